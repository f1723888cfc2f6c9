"""The trained Transformer: predictions, risk, provenance and its file."""

from dro_transformer.model.file import describe_action_sets, describe_setting
from dro_transformer.model.foreign import ForeignNetwork, Predictor
from dro_transformer.model.network import Network
from dro_transformer.model.provenance import (
    Provenance,
    Status,
    Training,
    steering_prints,
    training_prints,
)
from dro_transformer.model.setting import HasSetting, Setting, setting_of, token_dim
from dro_transformer.model.transformer import (
    Transformer,
    having_seen,
    network_of,
    risk,
    with_provenance,
)
from dro_transformer.model.units import Units
