"""The operators of formula text, by their KeOps names."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, SupportsIndex

from .. import operations
from ..graph import CATEGORIES, ONE, ZERO, Node, apply, concat, constant, fold, pad, spread, variable, window
from ..library import calculus, complexes, functions, masks, tensors
from ..primitives import PRIMITIVES

Value = Node | int | float | list[int]

_KINDS = {"f": "a formula", "i": "an integer", "l": "a list of integers"}


class Operator(NamedTuple):
    build: Callable[..., Node]
    kinds: str  # a letter of _KINDS for each argument, in capitals if the argument is optional

    def __call__(self, name: str, arguments: Sequence[Value]) -> Node:
        least = sum(map(str.islower, self.kinds))
        if not least <= len(arguments) <= len(self.kinds):
            counts = f"{least} to {len(self.kinds)}" if least < len(self.kinds) else least
            raise ValueError(f"the number of arguments of {name} is {counts}, not {len(arguments)}")
        values: list[Any] = []
        for position, (kind, value) in enumerate(zip(self.kinds.lower(), arguments, strict=False), 1):
            value = constant(value) if kind == "f" and isinstance(value, int | float) else value
            if not isinstance(value, {"f": Node, "i": int, "l": list}[kind]):
                raise ValueError(f"argument {position} of {name} must be {_KINDS[kind]}")
            values.append(value)
        return self.build(*values)


def _variable(position: int, size: int, category: int) -> Node:
    if position < 0 or size < 1 or category not in CATEGORIES:
        raise ValueError("a variable has a position from 0, a size from 1, and the category 0 (i), 1 (j) or 2")
    return variable(position, size, CATEGORIES[category])


def extract(vector: Node, start: int, size: int) -> Node:
    """`size` features of the vector from `start`, which must lie within it."""
    _check_window(start, size, vector.size)
    return window(vector, start, size)


def _embed(vector: Node, start: int, size: int) -> Node:
    """The vector at `start` among zeros, in `size` features."""
    _check_window(start, vector.size, size)
    return pad(vector, start, size)


def _check_window(start: int, size: int, whole: int) -> None:
    if start < 0 or size < 1 or start + size > whole:
        raise ValueError(f"the features {start}:{start + size} are not within the 0:{whole} of this vector")


def _repeat(vector: Node, size: int) -> Node:
    if size < 1 or size % vector.size:
        raise ValueError(f"copies of a vector of size {vector.size} do not make one of size {size}")
    return spread(vector, size)


def _ratio(numerator: int, denominator: int) -> Node:
    if not denominator:
        raise ValueError("the denominator of a constant cannot be zero")
    return constant(numerator / denominator)


def _raised(base: Node, exponent: Node) -> Node:
    is_plain = exponent.op == "constant" and is_plain_exponent(exponent.data[0])
    return plain_power(base, exponent.data[0]) if is_plain else apply("pow", base, exponent)


def plain_power(base: Node, exponent: float) -> Node:
    """base^exponent, for an exponent that passes `is_plain_exponent`."""
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", base)
    return operations.power(base, int(exponent))


def is_plain_exponent(value: float) -> bool:
    """Whether the exponent is whole or ±0.5, so that products or a root can stand for the general `pow`."""
    return abs(value) == 0.5 or (value.is_integer() and abs(value) < 2**31)


def with_lists(name: str, *lists: Iterable[SupportsIndex]) -> Callable[[Node, Node], Node]:
    """The operator of this name as a function of its two formulas, given the shapes and axes that follow them."""
    numbers: list[Value] = [[*map(operator.index, each)] for each in lists]
    return lambda a, b: OPERATORS[name](name, [a, b, *numbers])


_UNARY: dict[str, Callable[..., Node]] = {
    **{name: partial(fold, name.lower()) for name in ("Sum", "Min", "Max", "ArgMin", "ArgMax")},
    "Inv": ONE.__truediv__,
    "Square": lambda a: operations.power(a, 2),
    "Sign": operations.sign,
    "Step": operations.step,
    "ReLU": operations.relu,
    "SinXDivX": functions.sinxdivx,
    "Softplus": functions.softplus,
    "SqNorm2": operations.squared_norm,
    "Norm2": operations.norm,
    "Normalize": operations.normalize,
    "ComplexReal": complexes.real,
    "ComplexImag": complexes.imaginary,
    "Real2Complex": complexes.from_real,
    "Imag2Complex": complexes.from_imaginary,
    "Conj": complexes.conjugate,
    "ComplexAbs": complexes.modulus,
    "ComplexSquareAbs": complexes.squared_modulus,
    "ComplexAngle": complexes.angle,
    "ComplexExp": complexes.exp,
    "ComplexExp1j": complexes.exp1j,
    "ComplexSum": complexes.total,
    "AutoFactorize": lambda a: a,
}

_BINARY: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("Pow", "Powf", "**"), _raised),
    "Scalprod": operations.dot,
    "|": masks.or_else_dot,
    **dict.fromkeys(("NotEqual", "!="), functions.unequal),
    **dict.fromkeys(("LessOrEqual", "<="), operations.at_most),
    ">": lambda a, b: operations.less(b, a),
    ">=": lambda a, b: operations.at_most(b, a),
    "Maximum": functions.maximum,
    "SqDist": lambda a, b: operations.squared_norm(a - b),
    **dict.fromkeys(
        ("WeightedSqNorm", "SqNormIso", "SqNormDiag", "SymSqNorm"), lambda s, a: operations.quadratic_form(a, s)
    ),
    "Concat": concat,
    "MatVecMult": tensors.matrix_times_vector,
    "VecMatMult": tensors.vector_times_matrix,
    "TensorProd": partial(tensors.outer, "mul"),
    "ComplexAdd": complexes.add,
    "ComplexSubtract": complexes.subtract,
    "ComplexMult": complexes.multiply,
    "ComplexDivide": complexes.divide,
    "ComplexRealScal": complexes.scale,
    "GradMatrix": calculus.jacobian,
    **dict.fromkeys(("Divergence", "TraceOperator"), calculus.divergence),
    "Laplacian": calculus.laplacian,
    "Factorize": lambda a, _: a,
}

_TERNARY: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("Clamp", "ClampInt"), operations.clamp),
    "DiffClampInt": functions.within,
    "IfElse": functions.ifelse,
    "WeightedSqDist": lambda s, a, b: operations.quadratic_form(a - b, s),
    "SoftDTW_SqDist": functions.soft_dtw,
    **dict.fromkeys(("Grad", "AdjointOperator"), calculus.grad),
    "Diff": calculus.diff,
}

OPERATORS = {
    **{
        name: Operator(partial(apply, op), "f" * row.arity)
        for op, row in PRIMITIVES.items()
        for name in row.names.split()
    },
    **{
        name: Operator(build, "f" * count)
        for count, table in enumerate((_UNARY, _BINARY, _TERNARY), 1)
        for name, build in table.items()
    },
    "Var": Operator(_variable, "iii"),
    "IntCst": Operator(constant, "i"),
    "IntInv": Operator(partial(_ratio, 1), "i"),
    "RatCst": Operator(_ratio, "ii"),
    "Zero": Operator(partial(_repeat, ZERO), "i"),
    "Round": Operator(functions.rounded, "fI"),
    "Mod": Operator(functions.mod, "ffF"),
    **dict.fromkeys(("SumT", "ComplexSumT"), Operator(_repeat, "fi")),
    "Elem": Operator(lambda a, k: extract(a, k, 1), "fi"),
    "ElemT": Operator(lambda a, size, k: _embed(a, k, size), "fii"),
    "Extract": Operator(extract, "fii"),
    "ExtractT": Operator(_embed, "fii"),
    "OneHot": Operator(functions.one_hot, "fi"),
    "TensorDot": Operator(tensors.tensordot, "ffllllL"),
    "Kron": Operator(tensors.kron, "ffll"),
    "BSpline": Operator(functions.bspline, "ffi"),
    "SumLinOperator": Operator(calculus.sum_of_entries, "ffFF"),
    "Grad_WithSavedForward": Operator(lambda *arguments: calculus.grad(*arguments[:3]), "ffff"),
    "Diff_WithSavedForward": Operator(lambda *arguments: calculus.diff(*arguments[:3]), "ffff"),
}
