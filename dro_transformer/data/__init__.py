"""Datasets, their scaling into the box, windows of a series, and splits without leaks."""

from dro_transformer.data.dataset import (
    STRETCH,
    Arrangement,
    Dataset,
    arranged,
    arrangement_of,
    by_names,
    column_indices,
    lone,
    needs_all_digits,
    plain,
    printable,
    run_prints,
    sequences,
)
from dro_transformer.data.scaling import Scaling
from dro_transformer.data.splitting import (
    copy_groups,
    distinct_count,
    distinctive,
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
