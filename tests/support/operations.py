"""Every operation: as a method, as formula text, and in plain PyTorch.

Arguments are named after `operands`: a is a small scalar, u a positive vector and v a signed one, all of the pair;
p and q are the positive vectors of the row and of the column.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from redux import LazyTensor

OPERAND_TEXTS = {"a": "((x | y) / 2)", "u": "(p * q + Square((x | y) / 2))", "v": "(p - q + (x | y) / 2)"}


class Operation(NamedTuple):
    lazy: Callable
    text: str | None
    dense: Callable | None = None  # by default the same function, on tensors


def operands(x, y, p, q, dot):
    a = dot(x, y) / 2
    return {"a": a, "u": p * q + a * a, "v": p - q + a, "p": p, "q": q}


def total(v):
    return v.sum(-1, keepdim=True)


def cat(*vectors):
    shape = torch.broadcast_shapes(*(vector.shape[:-1] for vector in vectors))
    return torch.cat([vector.expand(*shape, -1) for vector in vectors], -1)


def square(v):
    return v.unflatten(-1, (2, 2))


def bspline(knots, x, k):
    def basis(n, degree):
        t = knots.split(1, -1)
        if degree == 0:
            return ((t[n] <= x) & (x < t[n + 1])).double()
        rising, falling = (x - t[n]) / (t[n + degree] - t[n]), (t[n + degree + 1] - x) / (t[n + degree + 1] - t[n + 1])
        return rising * basis(n, degree - 1) + falling * basis(n + 1, degree - 1)

    return cat(*(basis(n, k) for n in range(knots.shape[-1] - k - 1)))


def soft_dtw(x, y, gamma):
    """A soft minimum over every path, listed one by one."""

    def paths(i, j):
        if min(i, j) < 0:
            return []
        cost = (x[..., i] - y[..., j]) ** 2
        return [cost + c for c in paths(i - 1, j) + paths(i, j - 1) + paths(i - 1, j - 1)] if i + j else [cost]

    return -gamma * (-torch.stack(paths(x.shape[-1] - 1, y.shape[-1] - 1), -1) / gamma).logsumexp(-1, keepdim=True)


def complex_row(function, text):
    """Of u and v as two complex numbers each."""

    def dense(u, v):
        result = function(*(torch.view_as_complex(square(w).contiguous()) for w in (u, v)))
        return torch.view_as_real(result.resolve_conj()).flatten(-2) if result.is_complex() else result

    def lazy(u, v):
        result = function(*(w.unary("AutoFactorize", is_complex=True) for w in (u, v)))
        return result._reals if result.is_complex else result

    return Operation(lazy, text, dense)


def to_complex(lazy, text, dense):
    return Operation(lambda v: lazy(v)._reals, text, lambda v: torch.view_as_real(dense(v)).flatten(-2))


def method(name, argument, text=None):
    """One that tensors have too."""
    functions = {
        "a": lambda a: getattr(a, name)(),
        "u": lambda u: getattr(u, name)(),
        "v": lambda v: getattr(v, name)(),
    }
    return Operation(functions[argument], f"{text or name.capitalize()}({argument})")


KNOTS = [-0.6, -0.3, 0.0, 0.1, 0.6]
OPERATIONS = {
    **{name: method(name, "v") for name in ("exp", "sin", "cos", "abs", "sign", "atan", "square", "floor")},
    **{name: method(name, "v") for name in ("tanh", "sigmoid", "erf", "erfc", "expm1")},
    **{name: method(name, "u") for name in ("log", "sqrt", "rsqrt", "log1p")},
    **{name: method(name, "a") for name in ("asin", "acos")},
    "relu": method("relu", "v", "ReLU"),
    "acosh": Operation(lambda u: (u + 1).acosh(), "Acosh(u + 1)"),
    "arithmetic": Operation(lambda u, v: -(u + v) * (1 - v) / u, "Divide(Mult(Minus(Add(u, v)), Subtract(1, v)), u)"),
    "constants": Operation(
        lambda u: 1 / u + u / 3 - 2 / 7 + 5, "Inv(u) + u*IntInv(3) - RatCst(2,7) + IntCst(5) + Zero(4)"
    ),
    "integer-power": Operation(lambda u, v: v**3 + u**-2, "Pow(v, 3) + u**-2"),
    "real-power": Operation(lambda u, v: u**v + u**1.5, "Powf(u, v) + u**1.5"),
    "exponential": Operation(lambda v: 2**v, "2**v"),
    "step": Operation(lambda v: v.step(), "Step(v)", lambda v: (v >= 0).double()),
    "xlogx": Operation(lambda u: u.xlogx(), "XLogX(u)", lambda u: u * u.log()),
    "softplus": Operation(lambda v: functional.softplus(v * 3), "Softplus(3 * v)"),
    "silu": Operation(lambda v: functional.silu(v * 3), None),
    "gelu": Operation(lambda u, v: functional.gelu(v) + functional.gelu(v - u, approximate="tanh"), None),
    "leaky-relu": Operation(lambda v: functional.leaky_relu(v, 0.2), None),
    "remainder": Operation(
        lambda u, v: (5 * v) % u + 7 % (u + 2), None, lambda u, v: (5 * v) % u + u.new_tensor(7) % (u + 2)
    ),
    "cross": Operation(lambda u, v: torch.linalg.cross(u[..., :3], v[..., 1:]), None),
    "sinxdivx": Operation(lambda v: v.sinxdivx(), "SinXDivX(v)", lambda v: (v / math.pi).sinc()),
    "sinc": Operation(lambda v: v.sinc(), None),
    "atan2": Operation(lambda u, v: v.atan2(u - 1), "Atan2(v, u - 1)"),
    "round": Operation(lambda v: v.round(1), "Round(v, 1)", lambda v: v.round(decimals=1)),
    "mod": Operation(lambda u, v: (5 * v).mod(u, -1), "Mod(5 * v, u, -1)", lambda u, v: (5 * v + 1) % u - 1),
    "minimum": Operation(lambda u, v: v.minimum(u - 1), "Minimum(v, u - 1)"),
    "maximum": Operation(lambda u, v: v.maximum(u - 1), "Maximum(v, u - 1)"),
    "clamp": Operation(lambda u, v: v.clamp(-u / 4, u / 4), "Clamp(v, -u / 4, u / 4)"),
    "clamp-integers": Operation(
        lambda v: v.clamp(0, 1) + (v >= 0) * (v <= 1), "ClampInt(v, 0, 1) + DiffClampInt(v, 0, 1)"
    ),
    "ifelse": Operation(lambda a, u, v: v.ifelse(a, u), "IfElse(v, a, u)", lambda a, u, v: torch.where(v >= 0, a, u)),
    "where": Operation(lambda a, u, v: u.where(v > 0, a), None),
    "order": Operation(
        lambda a, v: (v < a) + 2 * (v <= 0) + 4 * (v > 0.5) + 8 * (v >= -a),
        "LessThan(v, a) + 2*LessOrEqual(v, 0) + 4*(v > 0.5) + 8*(v >= -a) + (v < 0) - (v <= 0)",
    ),
    "equality": Operation(
        lambda v: (v.floor() == 0) + 2 * (v.floor() != -1),
        "Equal(Floor(v), 0) * (Floor(v) == 0) + 2 * NotEqual(Floor(v), -1) * (Floor(v) != -1)",
    ),
    "dot": Operation(lambda u, v: u | v, "Scalprod(u, v)", lambda u, v: total(u * v)),
    "sqnorm2": Operation(lambda v: v.sqnorm2(), "SqNorm2(v)", lambda v: total(v * v)),
    "norm2": Operation(lambda v: v.norm2(), "Norm2(v)", lambda v: v.norm(dim=-1, keepdim=True)),
    "normalize": Operation(lambda v: v.normalize(), "Normalize(v)", lambda v: functional.normalize(v, dim=-1)),
    "sqdist": Operation(lambda u, v: u.sqdist(v), "SqDist(u, v)", lambda u, v: total((u - v) ** 2)),
    "weightedsqnorm": Operation(
        lambda a, u, v: v.weightedsqnorm(a) + v.weightedsqnorm(u) + 2 * v[:2].weightedsqnorm(u),
        "SqNormIso(a, v) + SqNormDiag(u, v) + SymSqNorm(u, Extract(v, 0, 2)) + WeightedSqNorm(u, Extract(v, 0, 2))",
        lambda a, u, v: total((a + u) * v * v) + 2 * (v[..., None, :2] @ square(u) @ v[..., :2, None])[..., 0],
    ),
    "weightedsqdist": Operation(
        lambda p, u, v: u.weightedsqdist(v, p), "WeightedSqDist(p, u, v)", lambda p, u, v: total(p * (u - v) ** 2)
    ),
    **{
        name: Operation(
            lambda v, name=name: getattr(v, name)(-1),
            text and f"{text}(v)",
            lambda v, function=function: function(v, -1, keepdim=True),
        )
        for name, text, function in [
            ("sum", "Sum", torch.sum),
            ("min", "Min", torch.amin),
            ("max", "Max", torch.amax),
            ("argmin", "ArgMin", torch.argmin),
            ("argmax", "ArgMax", torch.argmax),
            ("mean", None, torch.mean),
        ]
    },
    "prod": Operation(lambda v: v[:3].prod(), None, lambda v: v[..., :3].prod(-1, keepdim=True)),
    "windows": Operation(
        lambda u, v: LazyTensor.cat((u[1:3], v.elem(3), v.extract(0, 2)), -1),
        "ExtractT(Concat(Extract(u, 1, 2), Elem(v, 3)), 0, 5) + ElemT(Elem(v, 0), 5, 3) + ElemT(Elem(v, 1), 5, 4)",
        lambda u, v: cat(u[..., 1:3], v[..., 3:], v[..., :2]),
    ),
    "repeat": Operation(lambda a: a.unary("SumT", opt_arg=3), "SumT(a, 3)", lambda a: cat(a, a, a)),
    "one_hot": Operation(
        lambda a: (10 * a).one_hot(3), "OneHot(10 * a, 3)", lambda a: ((10 * a).round() == torch.arange(3)).double()
    ),
    "matvecmult": Operation(
        lambda u, v: u.concat(v).matvecmult(v),
        "MatVecMult(Concat(u, v), v)",
        lambda u, v: cat(total(u * v), total(v * v)),
    ),
    "vecmatmult": Operation(
        lambda u, v: v.vecmatmult(u.concat(v)),
        "VecMatMult(v, Concat(u, v))",
        lambda u, v: (v[..., None, :] @ cat(u, v).unflatten(-1, (4, 2)))[..., 0, :],
    ),
    "tensorprod": Operation(
        lambda u, v: u[:2].tensorprod(v),
        "TensorProd(Extract(u, 0, 2), v)",
        lambda u, v: (u[..., :2, None] * v[..., None, :]).flatten(-2),
    ),
    "difference_matrix": Operation(
        lambda u, v: u[:2].difference_matrix(v), None, lambda u, v: (u[..., :2, None] - v[..., None, :]).flatten(-2)
    ),
    "tensordot": Operation(
        lambda u, v: u.concat(v).keops_tensordot(v.concat(u[:2]), (2, 2, 2), (3, 2), (1,), (1,), (1, 2, 0)),
        "TensorDot(Concat(u, v), Concat(v, Extract(u, 0, 2)), [2, 2, 2], [3, 2], [1], [1], [1, 2, 0])",
        lambda u, v: torch.einsum(
            "...abc,...db->...dac", cat(u, v).unflatten(-1, (2, 2, 2)), cat(v, u[..., :2]).unflatten(-1, (3, 2))
        ).flatten(-3),
    ),
    "kron": Operation(
        lambda u, v: u.keops_kron(v[:2], (2, 2), (2, 1)),
        "Kron(u, Extract(v, 0, 2), [2, 2], (2, 1))",
        lambda u, v: torch.einsum("...ab,...c->...acb", square(u), v[..., :2]).flatten(-3),
    ),
    "bspline": Operation(
        lambda a, p: (p[0] * KNOTS).bspline(a, 2),
        "BSpline(Elem(p, 0) * Concat(Concat(-0.6, -0.3), Concat(0, Concat(0.1, 0.6))), a, 2)",
        lambda a, p: bspline(p[..., :1] * torch.tensor(KNOTS, dtype=torch.float64), a, 2),
    ),
    "softdtw": Operation(
        lambda u, v: u[:2].softdtw_sqdist(v[:3], 0.5),
        "SoftDTW_SqDist(Extract(u, 0, 2), Extract(v, 0, 3), 0.5)",
        lambda u, v: soft_dtw(u[..., :2], v[..., :3], 0.5),
    ),
    "grad": Operation(
        lambda p, q, v: (p * q).sin().grad(p, v),
        "(Grad(Sin(p*q), p, v) + Grad_WithSavedForward(Sin(p*q), p, v, v) + AdjointOperator(Sin(p*q), p, v)) / 3",
        lambda p, q, v: (p * q).cos() * q * v,
    ),
    "diff": Operation(
        lambda p, q, v: (p | q).exp().diff(q, v),
        "(Diff(Exp(p|q), q, v) + Diff_WithSavedForward(Exp(p|q), q, v, v) + SumLinOperator(Exp(p|q), q, 1, v)) / 3",
        lambda p, q, v: total(p * q).exp() * total(p * v),
    ),
    "grad_matrix": Operation(
        lambda p, q: (p | q).concat(p.sqnorm2()).grad_matrix(p),
        "GradMatrix(Concat(p | q, SqNorm2(p)), p)",
        lambda p, q: cat(q, 2 * p),
    ),
    "divergence": Operation(
        lambda p, q: ((p | q) * p).divergence(p), "Divergence((p | q) * p, p)", lambda p, q: 5 * total(p * q)
    ),
    "laplacian": Operation(
        lambda p, q: (-p.sqdist(q)).exp().laplacian(p),
        "Laplacian(Exp(-SqDist(p, q)), p)",
        lambda p, q: (4 * total((p - q) ** 2) - 8) * (-total((p - q) ** 2)).exp(),
    ),
    "trace": Operation(
        lambda a, p: (a * (LazyTensor((0, 4, 1)) | p) * p).trace_operator(LazyTensor((0, 4, 1))),
        "TraceOperator(a * (q | p) * p, q)",
        lambda a, p: a * total(p * p),
    ),
    "factorize": Operation(
        lambda u: (u * u).factorize(u).auto_factorize(), "AutoFactorize(Factorize(u * u, u))", lambda u: u * u
    ),
    "complex-sum": complex_row(lambda z, w: z + w - z.conj(), "ComplexSubtract(ComplexAdd(u, v), Conj(u))"),
    "complex-product": complex_row(lambda z, w: z * w, "ComplexMult(u, v)"),
    "complex-quotient": complex_row(lambda z, w: w / z, "ComplexDivide(v, u)"),
    "complex-scaling": complex_row(lambda z, w: z.real * w, "ComplexRealScal(ComplexReal(u), v)"),
    "complex-numbers": complex_row(lambda z, w: (1 / z - w * 2.0 + 1) * (z.imag + 1j), None),
    "complex-power": complex_row(lambda z, w: w**2 + z**-3 + z**0.5, None),
    "complex-exp": complex_row(lambda z, w: w.exp(), "ComplexExp(v)"),
    "complex-parts": complex_row(
        lambda z, w: w.imag * w.angle() + abs(w) + abs(z) ** 2,
        "ComplexImag(v) * ComplexAngle(v) + ComplexAbs(v) + ComplexSquareAbs(u)",
    ),
    "complex-total": Operation(
        lambda v: v.unary("AutoFactorize", is_complex=True).sum()._reals.unary("ComplexSumT", opt_arg=4),
        "ComplexSumT(ComplexSum(v), 4)",
        lambda v: square(v).sum(-2).tile(2),
    ),
    "real2complex": to_complex(LazyTensor.real2complex, "Real2Complex(v)", partial(torch.add, other=0j)),
    "imag2complex": to_complex(LazyTensor.imag2complex, "Imag2Complex(v)", partial(torch.mul, other=1j)),
    "exp1j": to_complex(LazyTensor.exp1j, "ComplexExp1j(v)", lambda v: (v * 1j).exp()),
}
