"""The layer in torch. Importing this loads torch."""

from dro_transformer.layers.torch.layer import torch_layer, torch_level
