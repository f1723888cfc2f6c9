"""A vector of float32 or float64 lanes for numba kernels.

With it a kernel reads like scalar code, loops over any number of tokens and coordinates, and still
fills the processor's vector registers. LLVM maps the vector to whatever the machine has.

Lanes support ``+``, ``-``, ``*`` and ``/`` with lanes of their precision and with numbers. A
product and a sum may be fused, which only removes a rounding. Nothing else is reordered.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

WIDTH = 16

Lanes = Any  # for annotations: the type exists only in compiled code

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, number: Any) -> None:
        self.number = number
        super().__init__(name=f"Lanes{WIDTH}x{number.bitwidth}")


def _vector(kind: _LanesType) -> Any:
    """Return the LLVM type of some lanes."""
    return _FLOATS if kind.number == types.float32 else ir.VectorType(ir.DoubleType(), WIDTH)


_SINGLES, _DOUBLES = _LanesType(types.float32), _LanesType(types.float64)
extending.register_model(_LanesType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _vector(kind))
)


def _kind(*kinds: Any) -> _LanesType:
    """Return the lanes that an operation works in: float32, unless it involves the others."""
    return _DOUBLES if _DOUBLES in kinds else _SINGLES


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, wanted: _LanesType) -> Any:
    """Return lanes as they are, and a number copied into every lane."""
    if kind == wanted:
        return value
    number = context.cast(builder, value, kind, wanted.number)
    first = builder.insert_element(_vector(wanted)(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of LLVM vectors into numba code, copying numbers into every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wanted = _kind(signature.return_type, *signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_lanes(context, builder, *pair, wanted) for pair in pairs))

    return lower


def _unary(emit: Callable[[Any, Any], Any]) -> Any:
    """Make a numba function of one vector from a function that emits its LLVM code."""
    return extending.intrinsic(lambda _, a: (_kind(a)(a), _lowering(emit)))


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Make a numba function of two vectors from a function that emits its LLVM code."""
    return extending.intrinsic(lambda _, a, b: (_kind(a, b)(a, b), _lowering(emit)))


def _define_operators(instruction: str, *operators: Any) -> None:
    """Let Python's `operators` on lanes compile to one LLVM instruction."""
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))
    for symbol in operators:
        extending.overload(symbol)(
            lambda a, b: (lambda a, b: apply(a, b)) if _kind(a, b) in (a, b) else None
        )


_define_operators("fadd", operator.add, operator.iadd)
_define_operators("fsub", operator.sub, operator.isub)
_define_operators("fmul", operator.mul, operator.imul)
_define_operators("fdiv", operator.truediv, operator.itruediv)


def _llvm(name: str) -> Callable[[Any, Any], Any]:
    """Return a function that emits a call of the vector intrinsic ``llvm.name``."""

    def emit(builder: Any, a: Any) -> Any:
        signature = ir.FunctionType(a.type, [a.type])
        symbol = f"llvm.{name}.v{WIDTH}f{32 if a.type == _FLOATS else 64}"
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), [a])

    return emit


def _any_at_most(builder: Any, a: Any, b: Any) -> Any:
    """Emit whether ``a <= b`` in any lane."""
    bits = builder.bitcast(builder.fcmp_ordered("<=", a, b), ir.IntType(WIDTH))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _power_of_two(builder: Any, whole: Any) -> Any:
    """Emit ``2 ** whole`` by writing the exponent bits of a float32."""
    biased = builder.add(builder.fptosi(whole, _INTEGERS), _INTEGERS([127] * WIDTH))
    return builder.bitcast(builder.shl(biased, _INTEGERS([23] * WIDTH)), _FLOATS)


full = _unary(lambda builder, number: number)
doubles = extending.intrinsic(lambda _, a: (_DOUBLES(a), _lowering(lambda builder, number: number)))
floor = _unary(_llvm("floor"))
absolute = _unary(_llvm("fabs"))
any_at_most = extending.intrinsic(lambda _, a, b: (types.boolean(a, b), _lowering(_any_at_most)))
power_of_two = _unary(_power_of_two)  # of whole numbers from -126 to 127
maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of ``table[row, column]`` as a pointer to lanes."""
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, values[0])
    pointer = cgutils.get_item_pointer(context, builder, kind, array, values[1:3])
    return builder.bitcast(pointer, _vector(_LanesType(kind.dtype)).as_pointer())


def _is_table(kind: Any) -> bool:
    """Tell whether a numba type is a C-contiguous matrix of floats."""
    return kind.dtype in (types.float32, types.float64) and (kind.ndim, kind.layout) == (2, "C")


def _load(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Read ``table[row, column : column + WIDTH]``, with no bounds check."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values)
        return builder.load(address, align=4, typ=_vector(signature.return_type))

    if not _is_table(table):
        return None
    return _LanesType(table.dtype)(table, types.intp, types.intp), lower


def _store(_: Any, table: Any, row: Any, column: Any, value: Any) -> Any:
    """Write ``table[row, column : column + WIDTH]``, with no bounds check."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[3], _address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    if not _is_table(table):
        return None
    return types.none(table, types.intp, types.intp, _LanesType(table.dtype)), lower


load = extending.intrinsic(_load)
store = extending.intrinsic(_store)
