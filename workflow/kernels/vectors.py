"""Vectors of 32 numbers, for kernels that run on the CPU only.

LLVM vectorises loops itself, but keeps no sum in registers from one short loop to the next, and
does not transpose. It maps these vectors to whatever registers the processor has.

Arrays are C-contiguous, and a place in one counts elements as if it were flat.
"""

import operator
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 32
SQUARE = 16  # the side of what `transpose` takes


class _Vector(numba.types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


@intrinsic
def load(context: Any, array: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=1)

    return _Vector(array.dtype)(array, numba.int64), build


@intrinsic
def store(context: Any, array: Any, place: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], address, align=1)

    return numba.void(array, numba.int64, _Vector(array.dtype)), build


@intrinsic
def broadcast(context: Any, value: Any) -> Any:
    """A vector with `value` in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        blank = context.get_value_type(signature.return_type)(ir.Undefined)
        first = builder.insert_element(blank, arguments[0], ir.IntType(32)(0))
        return _shuffle(builder, first, blank, [0] * LANES)

    return _Vector(value)(value), build


@intrinsic
def differences(context: Any, one: Any, other: Any) -> Any:
    """A number with a bit for each lane in which two vectors of integers differ."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.icmp_unsigned("!=", *arguments), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return numba.int64(one, one), build


@intrinsic
def transpose(
    context: Any, source: Any, start: Any, step: Any, target: Any, place: Any, stride: Any
) -> Any:
    """Copy a square's columns to the rows of another, in rising order. step, stride: of rows."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def addresses(kind: Any, array: Any, first: Any, gap: Any) -> list[Any]:
            places = [builder.add(first, builder.mul(gap, gap.type(n))) for n in range(SQUARE)]
            return [_address(context, builder, kind, array, each, SQUARE) for each in places]

        rows = [builder.load(each, align=1) for each in addresses(source, *arguments[:3])]
        half = SQUARE // 2
        zipped = [lane // 2 + lane % 2 * SQUARE for lane in range(2 * SQUARE)]
        for _ in range(half.bit_length()):
            rows = [
                _shuffle(builder, one, other, lanes)
                for one, other in zip(rows[:half], rows[half:], strict=True)
                for lanes in (zipped[:SQUARE], zipped[SQUARE:])
            ]
        for row, address in zip(rows, addresses(target, *arguments[3:]), strict=True):
            builder.store(row, address, align=1)

    return numba.void(source, numba.int64, numba.int64, target, numba.int64, numba.int64), build


def _address(
    context: Any, builder: Any, kind: Any, array: Any, place: Any, lanes: int = LANES
) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(start, [place]), vector.as_pointer())


def _shuffle(builder: Any, one: Any, other: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _define(operation: Any, instruction: str) -> None:
    """Let an operator take two vectors of floats."""

    @type_callable(operation)
    def result(context: Any) -> Any:
        return lambda one, other: one if isinstance(one, _Vector) and one == other else None

    @lower_builtin(operation, _Vector, _Vector)
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
