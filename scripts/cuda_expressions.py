"""Python expressions to CUDA C++, typed by Numba's own rules.

Every operand is cast to the type in which Numba would compute, so both devices do the same
arithmetic. Anything that is not listed here is refused.
"""

import ast
import builtins
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.registry import cpu_target

from workflow.kernels import compiler

TYPING = cpu_target.typing_context
TYPING.refresh()

OPERATORS = {
    ast.Add: (operator.add, "+"), ast.Sub: (operator.sub, "-"), ast.Mult: (operator.mul, "*"),
    ast.Div: (operator.truediv, "/"), ast.FloorDiv: (operator.floordiv, "floor_divide"),
    ast.Mod: (operator.mod, "modulo"), ast.Pow: (operator.pow, None),
    ast.LShift: (operator.lshift, "<<"), ast.RShift: (operator.rshift, ">>"),
    ast.BitAnd: (operator.and_, "&"), ast.BitOr: (operator.or_, "|"),
    ast.BitXor: (operator.xor, "^"), ast.Lt: (operator.lt, "<"), ast.LtE: (operator.le, "<="),
    ast.Gt: (operator.gt, ">"), ast.GtE: (operator.ge, ">="), ast.Eq: (operator.eq, "=="),
    ast.NotEq: (operator.ne, "!="), ast.USub: (operator.neg, "-"),
    ast.Invert: (operator.invert, "~"),
}  # fmt: skip
CASTS = {
    int: types.int64, np.int32: types.int32, np.int64: types.int64, np.uint64: types.uint64,
    np.float32: types.float32, np.float64: types.float64,
}  # fmt: skip
MATHS = {np.floor: "floor", np.ceil: "ceil", np.exp: "exp", np.log: "log"}
INTRINSICS = [
    (compiler.leading_zeros, "__clzll", types.uint64, types.uint64),
    (compiler.bits_of, "__float_as_int", types.float32, types.int32),
    (compiler.float_of, "__int_as_float", types.int32, types.float32),
]


class Untranslatable(Exception):
    pass


class Value(NamedTuple):
    code: str
    type: Any


def c_type(kind: Any) -> str:
    if isinstance(kind, types.Array):
        return f"Array<{c_type(kind.dtype)}, {kind.ndim}>"
    if isinstance(kind, types.BaseTuple):
        return f"Tuple<{', '.join(map(c_type, kind))}>"
    return "void" if kind == types.none else str(kind)


def cast(value: Value, kind: Any) -> Value:
    if value.type == kind:
        return value
    if not isinstance(value.type, types.Number | types.Boolean):
        raise Untranslatable(f"{value.type} is not a number")
    return Value(f"{c_type(kind)}({bare(value)})", kind)


def bare(value: Value) -> str:
    """Strip the code's outer parentheses. Only operators' results start with one."""
    return value.code[1:-1] if value.code.startswith("(") else value.code


def literal(constant: Any) -> Value:
    if isinstance(constant, bool):
        return Value(str(constant).lower(), types.boolean)
    if isinstance(constant, int):
        if constant >= 2**63:
            return Value(f"{constant:#x}ULL", types.uint64)
        code = f"{constant:#x}LL" if constant >= 0xFFFF else f"{constant}LL"
        return Value(f"({code})" if constant < 0 else code, types.int64)
    if isinstance(constant, float) and np.isnan(constant):
        return Value("__longlong_as_double(0x7ff8000000000000LL)", types.float64)
    if isinstance(constant, float) and np.isfinite(constant):
        return Value(f"({constant!r})" if constant < 0 else repr(constant), types.float64)
    raise Untranslatable(f"the constant {constant!r}")


def items(value: Value) -> list[Value]:
    return [Value(f"item<{index}>({value.code})", kind) for index, kind in enumerate(value.type)]


def apply(symbol: ast.AST, *operands: Value) -> Value:
    function, code = OPERATORS[type(symbol)]
    signature = TYPING.resolve_function_type(function, [value.type for value in operands], {})
    if signature is None or code is None:
        raise Untranslatable(f"{function.__name__} of {[value.type for value in operands]}")
    result = signature.return_type
    values = list(map(cast, operands, signature.args))
    if not isinstance(symbol, ast.cmpop):
        values = [cast(value, result) for value in values]
    elif values[0].type != values[1].type:
        raise Untranslatable(f"a comparison of {values[0].type} with {values[1].type}")
    if code.isidentifier():
        if result != types.int64:
            raise Untranslatable(f"{function.__name__} in {result}")
        return Value(f"{code}({', '.join(map(bare, values))})", result)
    *left, right = (value.code for value in values)
    text = f"({left[0]} {code} {right})" if left else f"({code}{right})"
    widened_by_c = not isinstance(symbol, ast.cmpop) and getattr(result, "bitwidth", 1) < 32
    return Value(c_type(result) + text if widened_by_c else text, result)


class Expressions:
    """Translates one function's expressions. variables: the type of each local now in scope."""

    def __init__(self, function: FunctionType, call: Callable[[Any, list[Value]], Value]) -> None:
        self.variables: dict[str, Any] = {}
        self._locals = function.__code__.co_varnames
        self._globals = vars(builtins) | function.__globals__
        self._call_translated = call

    def __call__(self, node: ast.expr) -> Value:
        if self._is_constant(node):
            return literal(self.evaluate(node))
        if not hasattr(self, f"_{type(node).__name__}"):
            raise Untranslatable(ast.unparse(node))
        return getattr(self, f"_{type(node).__name__}")(node)

    def evaluate(self, node: ast.expr) -> Any:
        """The value of an expression over the module's own names."""
        return eval(ast.unparse(node), self._globals)

    def condition(self, node: ast.expr) -> str:
        return bare(cast(self(node), types.boolean))

    def _is_constant(self, node: ast.expr) -> bool:
        return not any(
            isinstance(part, ast.Call | ast.Tuple) or getattr(part, "id", None) in self._locals
            for part in ast.walk(node)
        )

    def _Name(self, node: ast.Name) -> Value:
        if node.id not in self.variables:
            raise Untranslatable(f"{node.id} is read before it is set, or after its loop")
        return Value(node.id, self.variables[node.id])

    def _BinOp(self, node: ast.BinOp) -> Value:
        return apply(node.op, self(node.left), self(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return Value(f"(!{cast(self(node.operand), types.boolean).code})", types.boolean)
        return apply(node.op, self(node.operand))

    def _Compare(self, node: ast.Compare) -> Value:
        if len(node.ops) > 1:
            raise Untranslatable("a chained comparison")
        return apply(node.ops[0], self(node.left), self(node.comparators[0]))

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        values = list(map(self, node.values))
        if any(value.type != types.boolean for value in values):
            raise Untranslatable("`and` or `or` of numbers")
        symbol = " && " if isinstance(node.op, ast.And) else " || "
        return Value(f"({symbol.join(value.code for value in values)})", types.boolean)

    def _IfExp(self, node: ast.IfExp) -> Value:
        one, other = self._unified(self(node.body), self(node.orelse))
        return Value(f"({self.condition(node.test)} ? {one.code} : {other.code})", one.type)

    def _Tuple(self, node: ast.Tuple) -> Value:
        values = list(map(self, node.elts))
        kind = types.BaseTuple.from_types([value.type for value in values])
        return Value(f"tuple_of({', '.join(map(bare, values))})", kind)

    def _Subscript(self, node: ast.Subscript) -> Value:
        if isinstance(node.value, ast.Attribute) and node.value.attr == "shape":
            array = self(node.value.value)
            axis = range(array.type.ndim)[self.evaluate(node.slice)]
            return Value(f"{array.code}.shape[{axis}]", types.int64)
        value = self(node.value)
        if isinstance(value.type, types.BaseTuple):
            return items(value)[self.evaluate(node.slice)]
        if isinstance(node.slice, ast.Slice) and node.slice.step is None:
            start = self._index(node.slice.lower) if node.slice.lower else "0"
            stop = self._index(node.slice.upper) if node.slice.upper else f"{value.code}.shape[0]"
            return Value(f"{value.code}.slice({start}, {stop})", value.type)
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        axes = value.type.ndim - len(indices)
        code = value.code + "".join(f"[{self._index(index)}]" for index in indices)
        return Value(code, value.type.copy(ndim=axes) if axes else value.type.dtype)

    def _index(self, node: ast.expr) -> str:
        value = self(node)
        if not isinstance(value.type, types.Integer) or value.code.startswith("(-"):
            raise Untranslatable(f"the index {ast.unparse(node)}")
        return bare(value)

    def _Call(self, node: ast.Call) -> Value:
        if node.keywords:
            raise Untranslatable("keyword arguments")
        values = []
        for argument in node.args:
            is_starred = isinstance(argument, ast.Starred)
            values += items(self(argument.value)) if is_starred else [self(argument)]
        if ast.unparse(node.func).endswith(".dtype.type"):
            return cast(*values, self(node.func.value.value).type.dtype)
        function, first = self.evaluate(node.func), values[0]
        if function in CASTS:
            return cast(*values, CASTS[function])
        if function is len:
            return Value(f"{first.code}.shape[0]", types.int64)
        if function in (min, max):
            one, other = self._unified(*values)
            name = "lesser" if function is min else "greater"
            return Value(f"{name}({bare(one)}, {bare(other)})", one.type)
        if function is np.isnan:
            return Value(f"({first.code} != {first.code})", types.boolean)
        if function in MATHS and isinstance(first.type, types.Float):
            suffix = "f" if first.type == types.float32 else ""
            return Value(f"{MATHS[function]}{suffix}({bare(first)})", first.type)
        for intrinsic, name, takes, gives in INTRINSICS:
            if function is intrinsic and first.type == takes:
                return Value(f"{gives}({name}({bare(first)}))", gives)
        if hasattr(function, "forms"):
            function = function.forms[first.type]
        if not isinstance(function, FunctionType):
            raise Untranslatable(ast.unparse(node))
        return self._call_translated(function, values)

    def _unified(self, one: Value, other: Value) -> tuple[Value, Value]:
        kind = TYPING.unify_pairs(one.type, other.type)
        return cast(one, kind), cast(other, kind)
