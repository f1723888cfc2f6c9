"""The floor: a law in the ball on which no model can do well."""

from dro_transformer.robust.floor.floor import (
    TIME_SHARE,
    Floor,
    has_floor,
    robust_floor,
    transformer_floor,
)
