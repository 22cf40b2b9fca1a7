"""ComplexLazyTensor, against PyTorch's complex128."""

import pickle

import pytest
import torch

from redux import ComplexLazyTensor, Genred, LazyTensor, Vi, Vj


def close(got, want, tolerance=1e-12):
    assert got.shape == want.shape
    assert (got.cpu() - want).norm() <= tolerance * want.norm()


def test_a_fourier_transform_and_its_gradients(engine):
    x, y = (torch.randn(count, 19).div(4).requires_grad_() for count in (40, 70))
    v = torch.randn(70, 3, dtype=torch.complex64, requires_grad=True)
    kernel = (-1j * (Vi(x.to(engine.device)) | Vj(y.to(engine.device)))).exp()
    got, want = kernel.matvec(v.to(engine.device), engine=engine.name), (-1j * x.double() @ (y.double().T + 0j)).exp()
    want = want @ v.cdouble()
    assert got.dtype == torch.complex64
    close(got, want, 1e-5)
    for ours, exact in zip(*(torch.autograd.grad(r.abs().sum(), [x, y, v]) for r in (got, want)), strict=True):
        close(ours, exact, 1e-4)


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
