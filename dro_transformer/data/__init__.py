"""Datasets, their generators, readers and writers, scaling and windows."""

from dro_transformer.data.dataset import Arrangement, Dataset, arrangement_of, sequences
from dro_transformer.data.fingerprints import STRETCH, lone, needs_all_digits, run_prints
from dro_transformer.data.scaling import Scaling
from dro_transformer.data.splitting import fold_rows, split, without_latest
from dro_transformer.data.timeline import shown_targets
from dro_transformer.data.windows import cut_windows
