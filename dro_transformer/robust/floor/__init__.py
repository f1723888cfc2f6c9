"""The floor: a lower bound on every model's worst case, proved by a law in the ball."""

from dro_transformer.robust.floor.floor import (
    TIME_SHARE,
    Floor,
    has_floor,
    robust_floor,
    transformer_floor,
)
