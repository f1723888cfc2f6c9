"""Which back end runs a search."""

from dro_transformer._support import require_extra
from dro_transformer.search.backends.plain import Backend
from dro_transformer.search.objective import Objective


def make_backend(objective: Objective, device: str | None) -> Backend:
    setting = objective.setting
    if device == "numpy" or not (setting.layer.has_kernels and setting.loss.quadratic):
        return Backend(objective)
    if device is None:
        from dro_transformer.search.backends.compiled import CompiledBackend

        return CompiledBackend(objective)
    require_extra("torch", f"A search on the device {device!r}")
    from dro_transformer.search.backends.torch import TorchBackend

    return TorchBackend(objective, device)
