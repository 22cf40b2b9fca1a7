"""The reference: LazyTensor's interface on stored float64 arrays (*batch, M, N, D), with PyTorch's own autograd."""

import operator
from contextlib import contextmanager

import torch


def _raw(x):
    if isinstance(x, Dense):
        return x.array
    return x.to(Dense.dtype) if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=Dense.dtype)


def _lift(function):
    return lambda *operands: Dense(function(*map(_raw, operands)))


def _sum(a):
    return a.sum(-1, keepdim=True)


def _root(a):
    """With gradient 0 at 0."""
    return torch.where(a == 0, 0, torch.where(a == 0, 1, a).sqrt())


def _quadratic(a, s):
    if s.shape[-1] in (1, a.shape[-1]):
        return _sum(s * a * a)
    return _sum(a * (s.unflatten(-1, (a.shape[-1], -1)) @ a[..., None])[..., 0])


def _concat(a, b):
    shape = torch.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    return torch.cat([a.expand(*shape, -1), b.expand(*shape, -1)], -1)


def _soft_dtw(x, y, gamma):
    above = []
    for a in x.split(1, -1):
        row = []
        for j, b in enumerate(y.split(1, -1)):
            before = above[max(j - 1, 0) : j + 1] + row[-1:]
            least = -gamma * (-torch.stack(before) / gamma).logsumexp(0) if len(before) > 1 else sum(before)
            row.append((a - b) ** 2 + least)
        above = row
    return above[-1]


class Dense:
    dtype = torch.float64

    def __init__(self, array):
        self.array = array.to(Dense.dtype)

    @staticmethod
    @contextmanager
    def computing_in(dtype):
        before, Dense.dtype = Dense.dtype, dtype
        try:
            yield
        finally:
            Dense.dtype = before

    __add__ = __radd__ = _lift(operator.add)
    __mul__ = __rmul__ = _lift(operator.mul)
    __sub__, __rsub__ = _lift(operator.sub), _lift(lambda a, b: b - a)
    __truediv__, __rtruediv__ = _lift(operator.truediv), _lift(lambda a, b: b / a)
    __lt__, __gt__, __le__, __ge__ = map(_lift, (operator.lt, operator.gt, operator.le, operator.ge))
    __neg__, __or__ = _lift(operator.neg), _lift(lambda a, b: _sum(a * b))
    exp, log, sin, cos, abs, sign = map(_lift, (torch.exp, torch.log, torch.sin, torch.cos, torch.abs, torch.sign))
    relu, rsqrt, square, sqrt, concat = map(_lift, (torch.relu, torch.rsqrt, torch.square, _root, _concat))
    step, clamp = _lift(lambda a: a >= 0), _lift(lambda a, low, high: torch.minimum(torch.maximum(a, low), high))
    sigmoid = _lift(lambda a: torch.nn.functional.logsigmoid(a).exp())  # the usual derivative cancels near 1
    sqnorm2, norm2 = _lift(lambda a: _sum(a * a)), _lift(lambda a: _root(_sum(a * a)))
    sqdist, normalize = _lift(lambda a, b: _sum((a - b) ** 2)), _lift(lambda a: a / _root(_sum(a * a)))
    weightedsqnorm, weightedsqdist = _lift(_quadratic), _lift(lambda a, b, s: _quadratic(a - b, s))

    mod = _lift(lambda a, n, offset: a - n * ((a - offset) / n).floor())
    matvecmult = _lift(lambda a, v: (a.unflatten(-1, (-1, v.shape[-1])) @ v[..., None])[..., 0])
    tensorprod = _lift(lambda a, b: (a[..., None] * b[..., None, :]).flatten(-2))
    softdtw_sqdist = _lift(_soft_dtw)
    one_hot = _lift(lambda a, size: a.round() == torch.arange(int(size), device=a.device))
    where = _lift(lambda a, test, other: torch.where(test != 0, a, other))

    def __pow__(self, exponent):
        return Dense(self.array ** (exponent.array if isinstance(exponent, Dense) else exponent))

    def __getitem__(self, key):
        return Dense(self.array[..., key if isinstance(key, slice) else slice(key, key + 1)])

    def _reduced(self, function, axis):
        return Dense(function(self.array, -1, keepdim=True)) if axis == -1 else function(self.array, axis)

    def sum(self, axis):
        return self._reduced(torch.sum, axis)

    def min(self, axis):
        return self._reduced(torch.amin, axis)

    def max(self, axis):
        return self._reduced(torch.amax, axis)

    def argmin(self, axis):
        return self._reduced(torch.argmin, axis)

    def argmax(self, axis):
        return self._reduced(torch.argmax, axis)

    def min_argmin(self, axis):
        return tuple(self.array.min(axis))

    def max_argmax(self, axis):
        return tuple(self.array.max(axis))

    def logsumexp(self, axis, weight=1):
        return (self.array + _raw(weight).log()).logsumexp(axis)

    def sumsoftmaxweight(self, weight, axis):
        return (self.array.softmax(axis) * weight.array).sum(axis)

    def Kmin_argKmin(self, K, axis):
        return tuple(t[..., :K, :].squeeze(-1) for t in self.array.movedim(axis, -2).sort(dim=-2, stable=True))

    def Kmin(self, K, axis):
        return self.Kmin_argKmin(K, axis)[0]

    def argKmin(self, K, axis):
        return self.Kmin_argKmin(K, axis)[1]


# The contract: the relative error of a result, and of a gradient.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}
GRADIENT_TOLERANCE = {**TOLERANCE, torch.float32: 1e-4}


def error(got, want):
    assert got.shape == want.shape
    return ((got.detach().cpu().double() - want.detach()).norm() / want.detach().norm().clamp(min=1e-300)).item()


def _row_norms(tensor):
    return torch.atleast_2d(tensor).norm(dim=-1)


def assert_matches(got, want, tolerance):
    """Values within the relative tolerance, each row within twice that, and indices equal.

    A small row may have cancelled, which only the dense formula's own error could tell (contract.py). Here it counts
    as a quarter of a typical one.
    """
    for one, wanted in zip(*((r if isinstance(r, tuple) else (r,)) for r in (got, want)), strict=True):
        if wanted.is_floating_point():
            assert error(one, wanted) <= tolerance
            off, size = (_row_norms(t) for t in (one.detach().cpu() - wanted.detach(), wanted.detach()))
            assert (off <= 2 * tolerance * size.clamp(min=size.square().mean().sqrt() / 4)).all()
        else:
            assert one.dtype == torch.int64
            assert torch.equal(one.cpu(), wanted)


def assert_rows_match(got, want, tolerance):
    """Each row is within the tolerance of its own size. A row that is 0, or not finite, is exactly that."""
    assert got.shape == want.shape
    got, want = (t.detach().cpu().double().reshape(-1, t.shape[-1] if t.dim() else 1) for t in (got, want))
    is_finite = want.isfinite()
    torch.testing.assert_close(got[~is_finite], want[~is_finite], equal_nan=True)
    off, size = (t.where(is_finite, 0).abs().amax(1) for t in (got - want, want))
    assert (off <= tolerance * size).all(), f"a row is off by {(off / size).nan_to_num(0, 1).max():.1e} of itself"
