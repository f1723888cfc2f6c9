"""What a pickle holds, so that it still opens when the code has changed."""

from typing import Any, ClassVar


class FieldsOnly:
    """Pickles a dataclass as its fields, without what it has cached.

    A field that an older pickle lacks needs a default, or a `__setstate__` that fills it in.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({n: v for n, v in state.items() if n in self.__dataclass_fields__})
