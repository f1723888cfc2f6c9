"""The trained Transformer: predictions, risk, provenance and its file."""

from dro_transformer.model.errors import (
    error_of_mean,
    losses_and_errors,
    scored_entries,
    squared_errors,
)
from dro_transformer.model.file import describe_action_sets, describe_setting
from dro_transformer.model.foreign import ForeignNetwork, Predictor, as_predictor
from dro_transformer.model.network import Network
from dro_transformer.model.provenance import Provenance, Status, Training, steered_by, trained_on
from dro_transformer.model.setting import HasSetting, Setting, setting_of, token_dim
from dro_transformer.model.transformer import (
    Transformer,
    having_seen,
    network_of,
    risk,
    with_provenance,
)
from dro_transformer.model.units import Units
