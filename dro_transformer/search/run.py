"""The earlier home of `Budget`, until its last caller is converted."""

from dro_transformer._support import WORK_LIMIT, Run  # noqa: F401
