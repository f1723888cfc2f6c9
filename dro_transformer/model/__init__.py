"""The trained Transformer: predictions, risk, provenance and its file."""

from dro_transformer.model.file import describe_action_sets, describe_setting
from dro_transformer.model.provenance import Provenance, Status, Training
from dro_transformer.model.setting import HasSetting, Setting, token_dim
from dro_transformer.model.transformer import Transformer, risk
from dro_transformer.model.units import Units
