"""The layer in torch. Importing this loads torch."""

from dro_transformer.layers.grid import torch_level
from dro_transformer.layers.torch.layer import apply_side_by_side
