"""Datasets, their scaling into the box, windows of a series, and splits without leaks."""

from dro_transformer.data.dataset import (
    Arrangement,
    Dataset,
    arranged,
    arrangement_of,
    by_names,
    column_indices,
    plain,
    printable,
    sequences,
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
    cut_windows,
    naive_forecast,
    overlap_evidently,
    place_windows,
    shown_targets,
    windows_at,
)
