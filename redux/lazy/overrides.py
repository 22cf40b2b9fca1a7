"""PyTorch's functions on LazyTensors, as in `torch.exp(K)`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formulas.library import masks
from ..ops.options import as_integer
from ..runtime.pytorch_internals import break_graph
from .axes import over_axes

_METHODS = [
    *("exp", "log", "sqrt", "rsqrt", "square", "sin", "cos", "abs", "sign", "asin", "acos", "atan", "acosh", "tanh"),
    *("sigmoid", "erf", "erfc", "log1p", "expm1", "floor", "sinc", "atan2", "minimum", "maximum"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "detach", "conj", "angle"),
]
_ALIASES = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "arccosh": "acosh"}
_ALIASES |= {"absolute": "abs", "negative": "neg", "expit": "sigmoid", "clip": "clamp", "subtract": "sub"}
_ALIASES |= {"multiply": "mul", "divide": "div", "true_divide": "div", "truediv": "div", "concat": "cat"}
_REFLECTED = ("rsub", "rdiv", "rpow", "rmod", "rmatmul")
_OPERANDS = ("tensors", "condition", "input", "self", "other", "exponent")  # PyTorch's names for them, in their order
_OF_COMPLEX = ("conj", "angle", "real", "imag", "view_as_real")
_MOST_ENTRIES = 4096  # of a table, since each pair takes a pass over one line of it to look up its last index
_OPERATORS = ("mul", "neg", "pow", "lt", "le", "gt", "ge", "eq", "ne")


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    return input.clamp(min, max)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """A dense layer on the features. Unlike `@`, it means the same for a formula of one feature."""
    if isinstance(input, Tensor) or not isinstance(weight, Tensor):
        raise TypeError(
            "linear takes a formula and a tensor of weights: for weights that are a formula, use matvecmult"
        )
    real = input.real if input.is_complex else input
    features = real.ndim
    if weight.dim() not in (1, 2) or weight.shape[-1] != features:
        raise ValueError(
            f"linear: a formula of shape {input.shape} takes weights (E, {features}), not {tuple(weight.shape)}"
        )
    product = real._times_matrix(input, weight.t())
    return product if bias is None else product + bias


def _looked_up(kind: Any, table: Tensor, key: Any) -> Any:
    """`table[types_i, types_j]`. The axes that the key leaves are the features."""
    given = key if isinstance(key, tuple) else (key,)
    indices = [index if isinstance(index, kind) else as_integer(index) for index in given]
    if len(indices) > table.dim() or any(index is None for index in indices):
        raise IndexError(f"a table of shape {tuple(table.shape)} takes up to {table.dim()} LazyTensors or integers")
    if not 0 < table.numel() <= _MOST_ENTRIES or table.is_complex():
        raise ValueError(
            f"a LazyTensor indexes real tables of 1 to {_MOST_ENTRIES:,} entries, not a {table.dtype} one of shape "
            f"{tuple(table.shape)}: index a larger one by the tensor of each side, as in Vi(table[types])"
        )
    return kind._flattened(table)._looked_up(tuple(table.shape), *indices)


def _softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    """The formula's softplus never overflows, so it needs only a `threshold` that changes the result."""
    smooth = (input * beta).softplus() / beta
    return smooth if threshold >= 20 else input.where(input * beta > threshold, smooth)


def _quotient(input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        raise ValueError("a quotient of formulas takes no rounding_mode: (a / b).floor() floors the rounded quotient")
    return input / other


def _cat(kind: Any, tensors: Any, dim: int = 0) -> Any:
    first, *others = tensors
    return kind.cat([kind(first) if isinstance(first, Tensor) else first, *others], dim)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda input, *others, name=name: getattr(input, name)(*others) for name in _METHODS},
    **{name: getattr(operator, name) for name in _OPERATORS},
    "add": lambda input, other, alpha=1: input + (other if alpha == 1 else other * alpha),
    "sub": lambda input, other, alpha=1: input - (other if alpha == 1 else other * alpha),
    "div": _quotient,
    "or": operator.or_,
    "bitwise_or": lambda input, other: input._logic("bitwise_or", masks.logical_or, other),
    **dict.fromkeys(("and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("xor", "bitwise_xor"), operator.xor),
    "bitwise_not": operator.invert,
    "reciprocal": lambda input: 1 / input,
    "relu": lambda input, inplace=False: input.relu(),
    "silu": lambda input, inplace=False: input.silu(),
    "gelu": lambda input, approximate="none": input.gelu(approximate),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: input.leaky_relu(negative_slope),
    **dict.fromkeys(("remainder", "mod"), lambda input, other: input.mod(other)),
    **dict.fromkeys(
        ("cross", "linalg_cross"), lambda input, other, dim=None: input.cross(other, -1 if dim is None else dim)
    ),
    "sum": lambda input, dim=None, keepdim=False, **options: over_axes(input, "sum", dim, keepdim, **options),
    "mean": lambda input, dim=None, keepdim=False, **options: over_axes(input, "mean", dim, keepdim, **options),
    "where": lambda condition, input, other: condition._choose(input, other),
    "Tensor.where": lambda input, condition, other: input.where(condition, other),
    "nonzero": lambda input, as_tuple=False: input.nonzero(as_tuple),
    "real": lambda input: input.real,
    "imag": lambda input: input.imag,
    "view_as_real": lambda input: input._reals,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "softplus": _softplus,
}


def dispatch(kind: Any, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply the PyTorch function of this name. `kind` is the class of real formulas in which to wrap other operands."""
    if kwargs:
        args = (*args, *[kwargs[key] for key in _OPERANDS if key in kwargs])
        kwargs = {key: value for key, value in kwargs.items() if key not in _OPERANDS}
        kwargs = {
            "dim" if key == "axis" else key: value for key, value in kwargs.items() if key != "out" or value is not None
        }
    name = function.strip("_").removeprefix("special_")
    if name in _REFLECTED:
        name, args = name[1:], args[::-1]
    name = _ALIASES.get(name, name)
    if name == "cat":
        return _cat(kind, *args, **kwargs)
    if name == "getitem":
        return _looked_up(kind, *args)
    if name == "linear":
        return _linear(*args, **kwargs)
    if name == "matmul":
        left, right = args
        return right.__rmatmul__(left) if isinstance(left, Tensor) else left.__matmul__(right)
    if name == "bitwise_or" and torch.compiler.is_dynamo_compiling() and isinstance(args[0], Tensor):
        # Dynamo gives `tensor | K` this name too. For bools of several features the two differ, so it must not guess.
        if args[0].dtype == torch.bool and args[0].shape[-1:] not in ((), (1,)):
            break_graph()
        name = "or"
    if name in ("min", "max") and len(args) == 2 and isinstance(args[1], (Tensor, kind)):
        name += "imum"
    is_in_place = function.endswith("_") and not function.endswith("__")
    if name not in _FUNCTIONS or is_in_place:
        has_method = bool(args) and isinstance(args[0], kind) and callable(getattr(kind, name, None))
        advice = (
            f"see the method LazyTensor.{name}" if has_method else "reduce it to a tensor first, or call to_dense()"
        )
        raise TypeError(f"torch's {function} takes no LazyTensor: {advice}")
    if kwargs and (name in _METHODS or name in _OPERATORS or ("out" in kwargs and name not in ("sum", "mean"))):
        raise TypeError(f"with a LazyTensor, torch's {function} takes no {', '.join(kwargs)}: its result is a formula")
    first = args[0] if isinstance(args[0], (kind, kind._complex)) else kind(args[0])
    if name in _OF_COMPLEX and not first.is_complex:
        raise TypeError(f"torch's {function} takes a complex formula, and this one is real")
    # Tensors are wrapped first, since Dynamo would send an operator that has one back to `__torch_function__`.
    return _FUNCTIONS[name](first, *[kind(arg) if isinstance(arg, Tensor) else arg for arg in args[1:]], **kwargs)
