"""Registers the public classes for pickling."""

import sys

from dro_transformer import _pickling, control, data, layers, model, robust

vars(sys.modules[__package__])["_unpickle"] = vars(_pickling)["_unpickle"]
_pickling.register(
    *(control.Problem, control.Solution, control.BellmanSolution, data.Dataset, data.Scaling),
    *(layers.Grid, layers.Weights, model.Transformer, model.Provenance, model.Training),
    robust.WassersteinBall,
)
