"""ComplexLazyTensor, against PyTorch's complex128."""

import pickle

import pytest
import torch

from redux import ComplexLazyTensor, Genred, LazyTensor, Vi, Vj

from ..support.contract import assert_holds
from ..support.dense import assert_matches, assert_rows_match, error
from ..support.operations import cat, total


def real_rows(tensor):
    """A complex tensor as a real one with the same rows and norms. Each entry of a vector is a row."""
    if not tensor.is_complex():
        return tensor
    parts = torch.view_as_real(tensor.resolve_conj())
    return parts.flatten(-2) if tensor.dim() > 1 else parts


def close(got, want, tolerance=1e-12):
    assert got.shape == want.shape
    assert_matches(real_rows(got), real_rows(want), tolerance)


def test_a_fourier_transform_and_its_gradients(engine):
    def with_gradients(transform, x, y, v):
        """`v` holds the real and imaginary parts of the signal, so that all the data is real."""
        result = transform(x, y, torch.view_as_complex(v.unflatten(1, (-1, 2))))
        return real_rows(result), *torch.autograd.grad(result.abs().sum(), [x, y, v])

    def lazy(x, y, v):
        kernel = (-1j * (Vi(x.to(engine.device)) | Vj(y.to(engine.device)))).exp()
        result = kernel.matvec(v.to(engine.device), engine=engine.name)
        assert result.dtype == torch.complex64
        return result

    def reference(*tensors):
        return with_gradients(lambda x, y, v: (-1j * (x @ y.T)).exp() @ v, *tensors)

    x, y = (torch.randn(count, 19).div(4).requires_grad_() for count in (40, 70))
    v = real_rows(torch.randn(70, 3, dtype=torch.complex64)).requires_grad_()
    got = with_gradients(lazy, x, y, v)
    want = reference(x.double(), y.double(), v.double())
    for ours, exact, tolerance in zip(got, want, (1e-5, 1e-4, 1e-4, 1e-4), strict=True):
        assert error(ours, exact) <= tolerance
    assert_holds(got, reference, [x, y, v], gradients=3)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, w, x: z * w.conj() - 2 / z + z**2 - (1 - w),
        lambda z, w, x: x + 1j - x / w + z / x + x * z,
        lambda z, w, x: torch.tensor([1j, 2, 3], dtype=torch.complex128) * x + torch.ones(3) * -w,
        lambda z, w, x: (z * w)[..., 1:] + z[..., :1],
    ],
)
def test_arithmetic(function):
    z, w, x = (
        torch.randn(4, 1, 3).cdouble() + 1j,
        torch.randn(1, 5, 3, dtype=torch.complex128),
        torch.rand(4, 1, 1).double(),
    )
    got, want = function(*map(LazyTensor, (z, w, x))), function(z, w, x)
    assert (got.shape, got.dtype) == (want.shape, "complex128")
    close(got.to_dense(), want)
    close(pickle.loads(pickle.dumps(got)).sum(0), want.sum(0))
    close(got.T.mean(0), want.mean(1))
    close(got.sum(-1).diagonal(), want.sum(-1).diag())


def test_attributes_and_inherited_methods():
    z = torch.randn(4, 3, dtype=torch.complex128)
    lazy = Vi(z)
    assert isinstance(lazy, ComplexLazyTensor)
    assert (lazy.shape, lazy._shape, lazy.ndim, lazy.ni, lazy.is_complex) == ((4, 1, 3), (4, 1, 6), 6, 4, True)
    close(lazy.sqdist(Vj(z)).sum(1)[:, 0], (z[:, None] - z).abs().square().sum((1, 2)))
    close((lazy[1] * LazyTensor([1j, 2j])).sum(1), z[:, 1:2] * torch.tensor([1j, 2j]))
    close(lazy.concat(lazy)[1:3, :, :].sum(1), z[1:3].tile(2))
    lazy.backend = "CPU"
    assert lazy.exp().backend == "CPU"


def test_views_are_read_when_reducing():
    z = torch.randn(3, 4, dtype=torch.complex128)
    lazy = Vi(z.T.conj())
    z *= 2j
    close(lazy.sum(0), z.T.conj().sum(0, keepdim=True))


def test_placeholders_and_text():
    z = torch.randn(4, 2, dtype=torch.complex128)
    close((LazyTensor((0, 2, 0), is_complex=True) * Vj(z)).sum(1)(z), z * z.sum(0))
    got = Genred("ComplexMult(z, w)", ["z = Vi(4)", "w = Vj(4)"], axis=1)(z, z)
    close(got, torch.view_as_real(z * z.sum(0)).flatten(1))


def square(z):
    return z.unflatten(-1, (2, 2))


METHODS = {
    **{
        name: (lambda z, w, name=name: getattr(z * w, name)(),) * 2
        for name in ("sin", "cos", "tanh", "log", "sqrt", "rsqrt")
    },
    "powers": (lambda z, w: z**w + 2**z + z.real.exp() ** w + z**-2.0 + w**1.5,) * 2,
    "functions": (lambda z, w: torch.exp(z) * torch.conj(w) + torch.angle(z) + torch.abs(w),) * 2,
    "where": (lambda z, w: torch.where(z.real > 0, z, w) + w.where(w.imag > 0, 1j),) * 2,
    "ifelse": (lambda z, w: z.real.ifelse(z, w), lambda z, w: torch.where(z.real >= 0, z, w)),
    "equality": (lambda z, w: z * (z == z.conj()) + w * (z != w) + w * (z.real == z.real + 0j),) * 2,
    "prod": (lambda z, w: (z + w)[..., :3].prod(-1), lambda z, w: (z + w)[..., :3].prod(-1, keepdim=True)),
    "features": (
        lambda z, w: LazyTensor.cat((z.real[0], (z * w).extract(1, 2), w.elem(3).concat(z.imag[1])), -1),
        lambda z, w: cat(z.real[..., :1], (z * w)[..., 1:3], w[..., 3:], z.imag[..., 1:2]),
    ),
    "matvecmult": (lambda z, w: z.matvecmult(w[:2]), lambda z, w: (square(z) @ w[..., :2, None])[..., 0]),
    "vecmatmult": (lambda z, w: w[:2].vecmatmult(z), lambda z, w: (w[..., None, :2] @ square(z))[..., 0, :]),
    "a-real-vector": (lambda z, w: z.matvecmult(w.real[:2]), lambda z, w: (square(z) * w.real[..., None, :2]).sum(-1)),
    "outer": (
        lambda z, w: z.tensorprod(w) + z.difference_matrix(w) + z.keops_kron(w, [4], [4]),
        lambda z, w: (2 * z[..., None] * w[..., None, :] + z[..., None] - w[..., None, :]).flatten(-2),
    ),
    "tensordot": (
        lambda z, w: z.keops_tensordot(w, (2, 2), (2, 2), (1,), (0,)),
        lambda z, w: (square(z) @ square(w)).flatten(-2),
    ),
    "norms": (
        lambda z, w: z.normalize() * (z.sqdist(w) + z.sqdist(w.real) + w.norm2() + z.weightedsqdist(w, w.abs())),
        lambda z, w: (
            z
            / z.norm(dim=-1, keepdim=True)
            * (total((z - w).abs() ** 2 * (1 + w.abs()) + (z - w.real).abs() ** 2) + w.norm(dim=-1, keepdim=True))
        ),
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_methods_have_their_complex_meaning(device, name):
    (lazy, dense), shapes = METHODS[name], [(5, 1, 4), (1, 7, 4)]
    leaves = [torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in shapes]
    got, want = lazy(*(LazyTensor(leaf.to(device)) for leaf in leaves)).sum(1), dense(*leaves).sum(1)
    close(got, want)
    for ours, exact in zip(*(torch.autograd.grad(r.abs().sum(), leaves) for r in (got, want)), strict=True):
        close(ours, exact, 1e-11)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z / (1 + z),
        lambda z: 1 / z,
        lambda z: z.abs() + 0j,
        torch.sqrt,
        torch.log,
        torch.tanh,
        lambda z: z**-1,
    ],
)
def test_large_and_small_numbers(device, function):
    z = torch.randn(61, 1, dtype=torch.complex64) * 10 ** torch.arange(-30.0, 31)[:, None]
    z = torch.cat([z, torch.tensor([[-4 + 0j], [complex(-4, -0.0)]])])
    got = function(Vi(z.to(device))).sum(1)
    assert_rows_match(torch.view_as_real(got), torch.view_as_real(function(z.cdouble())), 2e-6)


def test_every_other_method_raises():
    z = Vi(torch.ones(3, 2, dtype=torch.complex64))
    others = [name for name in dir(LazyTensor) if name[0] != "_" and name not in vars(ComplexLazyTensor)]
    calls = [getattr(z, name) for name in others if name != "dim" and callable(getattr(LazyTensor, name))]
    assert len(calls) > 50
    calls += [z.__lt__, z.__ge__, z.__or__, z.real.__lt__, z.real.matvecmult]
    for call, argument in [*((call, z) for call in calls), (z.prod, 1), (z.reduction, "Min"), (z.explain, "min")]:
        with pytest.raises(TypeError, match="complex"):
            call(argument)
    assert torch.view_as_real(z).max(0).tolist() == [[1, 0, 1, 0]]
