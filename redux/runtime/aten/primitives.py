"""The element-wise primitives as PyTorch operations. Each takes `out`: None, a tensor to resize, or an operand."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from ...formulas.library.digits import BITS, COUNT, Operation

FEW_TERMS = 4  # a sum of up to this many is written out, since PyTorch's loops are fast only along a long axis
_UNSHARED_TERMS = 16384  # on a CPU, PyTorch does not divide a sum of up to this many terms among its threads


def strong_mul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a · b, but 0 if either is 0, even if the other is inf or NaN."""
    is_nonzero = torch.logical_and(a, b)
    return torch.mul(a, b, out=out).masked_fill_(is_nonzero.logical_not_(), 0)


def _strong_div(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    is_zero = (a == 0) | b.isinf()
    return torch.div(a, b, out=out).masked_fill_(is_zero, 0)


def sub_shift(score: Tensor, shift: Tensor, out: Tensor | None = None) -> Tensor:
    """score - shift, but 0 if they are equal, even if both are infinite."""
    is_top = score == shift
    return torch.sub(score, shift, out=out).masked_fill_(is_top, 0)


def _binade(a: Tensor, out: Tensor | None) -> Tensor:
    """The power of two at or below |a|, or 1 for 0, clamped so that it and its reciprocal are normal numbers."""
    least = torch.finfo(a.dtype).smallest_normal
    integers, exponent = (torch.int32, 0x7F800000) if a.dtype == torch.float32 else (torch.int64, 0x7FF << 52)
    powers = (a.abs().masked_fill_(a == 0, 1).view(integers) & exponent).view(a.dtype)
    return torch.clamp(powers, least, 1 / least, out=out)


def _mod(a: Tensor, n: Tensor, offset: Tensor, out: Tensor | None) -> Tensor:
    near = torch.fmod(a, n)  # exact
    quotient = ((near - offset) / n).floor_()
    below, above = ((near - strong_mul(q, n) - offset) * n.sign() for q in (quotient, quotient + 1))
    quotient += (above >= 0).to(a.dtype) - (below < 0).to(a.dtype)
    return torch.sub(near, strong_mul(quotient, n), out=out)


def _int64(*arguments: Tensor, out: Tensor | None) -> Tensor:
    """One digit of an int64 product, quotient or remainder, or NaN for a division by 0.

    The arguments are the digits of both operands, the number of the operation, and that of the digit.
    """
    *digits, operation, place = arguments
    a, b = (sum(d.long() << BITS * k for k, d in enumerate(side)) for side in (digits[:COUNT], digits[COUNT:]))
    is_undefined = (b == 0) & (operation != Operation.MULTIPLY)
    compute = torch.mul, partial(torch.div, rounding_mode="floor"), torch.remainder
    digit = compute[operation](a, torch.where(is_undefined, 1, b)) >> BITS * place
    digit = digit if place == COUNT - 1 else digit & (1 << BITS) - 1
    return torch.where(is_undefined, digits[0].new_full((), torch.nan), digit.to(digits[0].dtype), out=out)


def _power(a: Tensor, exponent: int, out: Tensor | None) -> Tensor:
    """An integer power by repeated squaring, as the CUDA kernels compute it."""
    if exponent <= 3:
        return torch.pow(a, exponent, out=out)
    half = _power(a, exponent // 2, None)
    return torch.mul(half, half * a if exponent % 2 else half, out=out)


def feature_sum(a: Tensor, out: Tensor | None) -> Tensor:
    """The sum over the last axis, in an order that depends on its length alone.

    So a pair has the same bits in any tile or list. PyTorch's own sum has that property on a CPU, until it divides one
    sum among its threads.
    """
    if a.shape[-1] <= FEW_TERMS:
        return reduce(torch.add, a.split(1, -1)) if a.shape[-1] > 1 else a.clone()
    while a.shape[-1] > (_UNSHARED_TERMS if a.is_cpu else 1):
        half, is_odd = divmod(a.shape[-1], 2)
        whole, a = a, a[..., :half] + a[..., half : 2 * half]
        a[..., :is_odd] += whole[..., 2 * half :]
    return torch.sum(a.contiguous(), -1, keepdim=True, out=out)


def _alike_everywhere(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a binary function so that its result does not depend on an element's position in the tensor.

    On a CPU, PyTorch rounds it differently in its vector loop and in the scalar loop that follows, so equal pairs would
    not tie. A strided result takes the scalar loop throughout.
    """

    def scalar(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
        if not a.is_cpu:
            return function(a, b, out=out)
        shape = torch.broadcast_shapes(a.shape, b.shape)
        result = function(a, b, out=a.new_empty(*shape, 2)[..., 0])
        return result.contiguous() if out is None else out.resize_(shape).copy_(result)

    return scalar


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "power": _power,
    "pow": _alike_everywhere(torch.pow),
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "rsqrt": lambda a, out: torch.rsqrt(a.masked_fill(a == 0, torch.inf), out=out),
    "sin": torch.sin,
    "cos": torch.cos,
    "asin": torch.asin,
    "acos": torch.acos,
    "atan": torch.atan,
    "atan2": _alike_everywhere(torch.atan2),
    "acosh": torch.acosh,
    "tanh": torch.tanh,
    # torch.sigmoid rounds differently in its vector and scalar loops (see `_alike_everywhere`).
    "sigmoid": lambda a, out: torch.neg(a, out=out).exp_().add_(1).reciprocal_(),
    "erf": torch.erf,
    "erfc": torch.erfc,
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "xlogx": lambda a, out: torch.xlogy(a, a, out=out),
    "floor": torch.floor,
    "abs": torch.abs,
    "minimum": torch.minimum,
    "less": lambda a, b, out: torch.lt(a, b, out=out).to(a.dtype),
    "equal": lambda a, b, out: torch.eq(a, b, out=out).to(a.dtype),
    "where": lambda test, a, b, out: torch.where(test != 0, a, b, out=out),
    "strong_mul": strong_mul,
    "strong_div": _strong_div,
    "sub_shift": sub_shift,
    "binade": _binade,
    "mod": _mod,
    "int64": _int64,
}
