"""Python functions to CUDA C++, once for each set of argument types.

A variable keeps one type, and a loop's variable belongs to its loop. Numba allows more, so a
function that relies on that is refused rather than translated into something else.
"""

import ast
import inspect
from types import FunctionType
from typing import Any

from cuda_expressions import Expressions, Untranslatable, Value, apply, bare, c_type, cast, items
from numba import types


class Program:
    """The translated functions. definitions: those called so far, callees first."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._results: dict[tuple, Any] = {}

    def call(self, function: FunctionType, arguments: list[Value]) -> Value:
        package, module = function.__module__.split(".")[-2:]
        name = f"{package}_{module}_{function.__name__.lstrip('_')}"
        key = (function, *(argument.type for argument in arguments))
        if key not in self._results:
            translated = _Function(self, function, key[1:])
            self.definitions.append(translated.definition(name))
            self._results[key] = translated.result
        return Value(f"{name}({', '.join(map(bare, arguments))})", self._results[key])


class _Function:
    def __init__(self, program: Program, function: FunctionType, kinds: tuple) -> None:
        lines, self._first_line = inspect.getsourcelines(function)
        [tree] = ast.parse("".join(lines)).body
        self._file = inspect.getfile(function)
        self._parameters = dict(zip([arg.arg for arg in tree.args.args], kinds, strict=True))
        self._declared = dict(self._parameters)
        self._counters: list[str] = []
        self._translate = Expressions(function, program.call)
        self._translate.variables |= self._parameters
        self.result: Any = types.none
        self._body = self._block(tree.body[1:] if ast.get_docstring(tree) else tree.body)

    def definition(self, name: str) -> str:
        declared = [f"{c_type(kind)} {variable}" for variable, kind in self._declared.items()]
        count = len(self._parameters)
        heading = f"SCALAR {c_type(self.result)} {name}({', '.join(declared[:count])}) {{"
        return "\n".join([heading, *(f"  {each};" for each in declared[count:]), *self._body, "}"])

    def _block(self, statements: list[ast.stmt]) -> list[str]:
        lines = []
        for statement in statements:
            try:
                lines += self._statement(statement)
            except Untranslatable as error:
                line = self._first_line + statement.lineno - 1
                raise SystemExit(f"{self._file}:{line}: cannot be translated: {error}") from None
        return [f"  {line}" for line in lines]

    def _statement(self, node: ast.stmt) -> list[str]:
        translate = self._translate
        match node:
            case ast.Assign(targets=[ast.Name() | ast.Subscript() as target]):
                return self._store(target, translate(node.value))
            case ast.Assign():
                value = translate(node.value)
                held = Value("assigned_", value.type)
                stores = [line for target in node.targets for line in self._store(target, held)]
                return [f"{{ auto assigned_ = {bare(value)}; {' '.join(stores)} }}"]
            case ast.AugAssign():
                value = apply(node.op, translate(node.target), translate(node.value))
                return self._store(node.target, value)
            case ast.If():
                lines = [f"if ({translate.condition(node.test)}) {{", *self._block(node.body)]
                return [*lines, *(["} else {", *self._block(node.orelse)] * bool(node.orelse)), "}"]
            case ast.While(orelse=[]):
                return [
                    f"while ({translate.condition(node.test)}) {{",
                    *self._block(node.body),
                    "}",
                ]
            case ast.For(target=ast.Name(), iter=ast.Call(func=ast.Name(id="range")), orelse=[]):
                return self._count(node)
            case ast.Return(value=None) | ast.Break() | ast.Continue():
                return [f"{ast.unparse(node)};"]
            case ast.Return():
                value = translate(node.value)
                if self.result not in (types.none, value.type):
                    raise Untranslatable(f"both {self.result} and {value.type} are returned")
                self.result = value.type
                return [f"return {bare(value)};"]
            case ast.Expr(value=ast.Call()):
                return [f"{translate(node.value).code};"]
        raise Untranslatable(ast.unparse(node))

    def _store(self, target: ast.expr, value: Value) -> list[str]:
        if isinstance(target, ast.Tuple):
            pairs = zip(target.elts, items(value), strict=True)
            return [line for pair in pairs for line in self._store(*pair)]
        if isinstance(target, ast.Name):
            name = target.id
            if name in self._counters:
                raise Untranslatable(f"{name} is set within its loop")
            if self._declared.setdefault(name, value.type) != value.type:
                raise Untranslatable(f"{name} is both {self._declared[name]} and {value.type}")
            self._translate.variables[name] = value.type
            return [f"{name} = {bare(value)};"]
        place = self._translate(target)
        if isinstance(place.type, types.Array):
            return [f"{place.code}.fill({bare(cast(value, place.type.dtype))});"]
        return [f"{place.code} = {bare(cast(value, place.type))};"]

    def _count(self, loop: ast.For) -> list[str]:
        bounds, name = list(map(self._translate, loop.iter.args)), loop.target.id
        kind = types.uint64 if all(b.type == types.uint64 for b in bounds) else types.int64
        codes = [bare(cast(bound, kind)) for bound in bounds]
        start, stop, step = (["0", *codes] if len(codes) == 1 else codes)[:2] + (codes[2:] or ["1"])
        # A step that is not a constant is taken to be positive.
        test = f"{name} {'>' if step.startswith('-') else '<'} end_{name}"
        self._translate.variables[name] = kind
        self._counters.append(name)
        body = self._block(loop.body)
        del self._translate.variables[self._counters.pop()]
        heading = f"for ({kind} end_{name} = {stop}, {name} = {start}; {test}; {name} += {step}) {{"
        return [heading, *body, "}"]
