"""The Transformer: its setting, forward pass, file and torch export; and other people's models."""

from dro_transformer.model.file import (
    Calibration,
    Provenance,
    Status,
    Training,
    describe_action_sets,
    describe_setting,
    steered_by,
    trained_on,
)
from dro_transformer.model.network import (
    ForeignNetwork,
    Network,
    Predictor,
    as_predictor,
    error_of_mean,
    losses_and_errors,
    scored_entries,
    squared_errors,
)
from dro_transformer.model.setting import (
    MAX_WIDTH,
    HasSetting,
    Setting,
    Units,
    setting_of,
    token_dim,
)
from dro_transformer.model.transformer import (
    Transformer,
    having_seen,
    model_from_bytes,
    model_to_bytes,
    network_of,
    risk,
    with_provenance,
)
