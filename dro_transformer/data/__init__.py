"""Datasets, their scaling, windows of a series, splits without leaks, and what data chose what."""

from dro_transformer.data.dataset import (
    AHEAD,
    Arrangement,
    Dataset,
    arranged,
    arrangement_of,
    by_names,
    column_indices,
    input_columns,
    name_key,
    names_or_numbers,
    printable,
    sequences,
)
from dro_transformer.data.origin import (
    NOTHING,
    ORIGINS,
    Choice,
    Origin,
    Seen,
    combined_origin,
    marked,
    origin_of,
    seen_by,
)
from dro_transformer.data.scaling import Scaling
from dro_transformer.data.splitting import (
    are_same,
    check_is_new,
    copy_groups,
    fold_rows,
    split,
    without_latest,
)
from dro_transformer.data.windows import (
    are_windows,
    cut_windows,
    drifts,
    naive_forecast,
    overlap_evidently,
    place_windows,
    shown_targets,
    windows_at,
)
