"""`solve` and `KernelSolve`, against dense float64."""

from unittest import mock

import pytest
import torch

from redux import KernelSolve, LazyTensor, Pm, Vi, Vj, cluster
from redux.codegen.cuda.preparation import PackedLayout
from redux.runtime import dispatch
from redux.runtime.aten import tiles
from redux.runtime.cuda import operands

from ..conftest import needs_gpu
from ..support.dense import assert_matches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def gauss(x):
    return (-LazyTensor(x.unsqueeze(-2)).sqdist(x.unsqueeze(-3))).exp()


def exact(x, b, alpha):
    matrix = (-(x.double().unsqueeze(-2) - x.double().unsqueeze(-3)).square().sum(-1)).exp()
    return torch.linalg.solve(matrix + alpha * torch.eye(x.shape[-2], dtype=torch.float64), b.double())


def products(call):
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        result = call()
    return result, sum(each.args[1].reuse is not None for each in run.call_args_list)


@pytest.mark.parametrize("width", [1, 3, 20])
@pytest.mark.quick
def test_solutions_and_gradients(engine, width):
    leaves = [t.requires_grad_() for t in (torch.randn(150, 19) / 4, torch.randn(150, width), torch.tensor(0.5))]
    x, b, alpha = (leaf.to(engine.device) for leaf in leaves)
    got, want = gauss(x).solve(b, alpha=alpha, eps=1e-7, engine=engine.name), exact(*leaves)
    assert_matches(got, want, 1e-5)
    probe = torch.randn(want.shape)
    got, want = (torch.autograd.grad((result.cpu() * probe).sum(), leaves) for result in (got, want))
    assert_matches(got, tuple(gradient.double() for gradient in want), 1e-4)


def test_higher_orders_forward_mode_and_vmap():
    x, b, alpha = (t.double().requires_grad_() for t in (torch.randn(5, 2), torch.randn(2, 5, 2), 1 + torch.rand(5, 1)))

    def solve(x, b, alpha):
        return gauss(x).solve(b, alpha=alpha, eps=1e-13)

    assert_matches(solve(x, b, alpha), exact(x, b, alpha), 1e-12)
    assert torch.autograd.gradcheck(solve, (x, b, alpha), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(solve, (x, b, alpha), fast_mode=True)
    got, want = (torch.func.hessian(lambda x, f=f: f(x, b, alpha).square().sum())(x) for f in (solve, exact))
    assert_matches(got, want, 1e-10)


def test_each_column_has_its_own_relative_tolerance(device):
    x, scales = torch.randn(2, 60, 3), torch.tensor([1e-30, 1e-7, 0, 1, 1e30])
    b = torch.randn(60, 5) * scales
    got = gauss(x.to(device)).solve(b.to(device), alpha=1.0).cpu()
    assert not got[..., 2].any()
    for column in (0, 1, 3, 4):
        assert_matches(got[..., column], exact(x, b, 1)[..., column], 1e-5)


def test_the_forms_of_a_system():
    x, b = torch.randn(40, 2).double(), torch.randn(40, 2).double()
    want, options = exact(x, b, 0.3), {"alpha": 0.3, "eps": 1e-13}
    waiting = (-Pm(2, 1) * Vi(0, 2).sqdist(Vj(0, 2))).exp().solve(Vi(1, 2), **options)
    text = "Exp(-SqDist(x, y)) * b"
    for got in [
        gauss(x).solve(Vi(b), **options),
        gauss(x).solve(b, call=False)(**options),
        (gauss(x) * Vj(0, 2)).solve(b, var=Vj(0, 2), **options),
        waiting(x, b, x.new_ones(1)),
        KernelSolve(text, ["x = Vi(2)", "y = Vj(2)", "b = Vj(2)"], "b", axis=1)(x, x, b, **options),
        KernelSolve(text, ["x = Vi(2)", "y = Vj(2)", "b = Vi(2)"], "b")(x, x, b, **options),
    ]:
        assert_matches(got, want, 1e-11)
    assert_matches(gauss(x).solve(b[:, 0], **options), want[:, 0], 1e-11)
    assert gauss(x[:0]).solve(b[:0]).shape == (0, 2)


def test_a_matrix_valued_kernel_couples_the_columns():
    x, b, mixing = torch.randn(30, 2).double(), torch.randn(30, 2).double(), torch.tensor([[2, 1], [1, 3]]).double()
    unknown = Vj(0, 2)
    got = (gauss(x) * Pm(mixing.flatten()).matvecmult(unknown)).solve(b, var=unknown, alpha=0.1, eps=1e-13)
    matrix = torch.kron((-(x[:, None] - x).square().sum(-1)).exp(), mixing) + 0.1 * torch.eye(60).double()
    assert_matches(got.flatten(), torch.linalg.solve(matrix, b.flatten()), 1e-11)


def test_a_block_diagonal_system(device):
    x, b, blocks = torch.randn(50, 2), torch.randn(50, 1), torch.tensor([[0, 20], [20, 50]])
    ranges = cluster.from_matrix(blocks, blocks, torch.eye(2))
    got = gauss(x.to(device)).solve(b.to(device), alpha=1.0, ranges=ranges)
    assert_matches(got, torch.cat([exact(x[:20], b[:20], 1), exact(x[20:], b[20:], 1)]), 1e-5)


def test_preconditioners_save_iterations(device):
    x, b = torch.rand(2, 400, 2).double() * 3, torch.randn(400, 2).double()
    want, inverse = exact(x, b, 1e-3), exact(x, torch.eye(400), 1e-3).to(device)
    counts = []
    for choice in (None, "pivoted_cholesky", lambda residual: inverse @ residual):
        solve = gauss(x.to(device)).solve(b.to(device), alpha=1e-3, eps=1e-11, preconditioner=choice, call=False)
        got, count = products(solve)
        assert_matches(got, want, 1e-8)
        counts.append(count)
    assert counts[0] > 10 * counts[1]
    assert counts[2] <= 3


def test_a_rank_beyond_the_kernels_own():
    x, b = torch.randn(30, 2), torch.randn(30, 1)
    got = (Vi(x) | Vj(x)).solve(b, alpha=0.5, preconditioner="pivoted_cholesky")
    assert_matches(got, torch.linalg.solve(x.double() @ x.double().T + torch.eye(30) / 2, b.double()), 1e-5)


def residual(x, a, b, alpha):
    matrix = (-(x.double()[:, None] - x.double()).square().sum(-1)).exp()
    return ((matrix @ a.double() + alpha * a - b).norm(dim=0) / b.norm(dim=0)).max().item()


def test_the_users_own_limit_warns_and_gives_the_best_iterate(device):
    x, b, residuals = torch.randn(50, 2, device=device), torch.randn(50, 2, device=device), []
    for limit in (3, 10, 20, 40):
        with pytest.warns(RuntimeWarning, match=rf"after {limit} iterations with a relative residual of \d"):
            a, info = gauss(x).solve(b, alpha=1e-3, max_iter=torch.tensor(limit), return_info=True)
        assert info == (limit, pytest.approx(residual(x, a, b, 1e-3), rel=1e-2))
        residuals.append(info.residual)
    assert residuals == sorted(residuals, reverse=True) and residuals[-1] < residuals[0] <= 1


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.float32, 1e-10), (torch.float64, 0.0)])
def test_a_singular_system_is_soon_an_error(device, dtype, alpha):
    x, b = torch.rand(200, 2, dtype=dtype, device=device), torch.randn(200, 2, dtype=dtype, device=device)
    with pytest.raises(torch.linalg.LinAlgError, match=r"after (\d+|1,000) iterations .* residual of .* raise alpha"):
        gauss(x).solve(b, alpha=alpha)


def test_a_near_miss_warns():
    x, b = torch.linspace(0, 1, 8)[:, None], torch.randn(8, 1)
    with pytest.warns(RuntimeWarning, match=r"after \d{1,3} iterations .* raise alpha"):
        a = gauss(x).solve(b, alpha=1e-5)
    assert residual(x, a, b, 1e-5) < 0.1


def test_a_long_plateau_is_no_stagnation():
    x, b = 4 * torch.rand(300, 2, dtype=torch.float64), torch.randn(300, 1, dtype=torch.float64)
    a, info = gauss(x).solve(b, alpha=1e-6, return_info=True)
    assert info.iterations > 1000 and residual(x, a, b, 1e-6) < 2e-6


def test_a_first_guess(device):
    x, b = torch.randn(80, 2, device=device), torch.randn(80, device=device, requires_grad=True)
    cold, first = gauss(x).solve(b, alpha=0.5, eps=1e-5, return_info=True)
    warm, second = gauss(x).solve(b, alpha=0.5, eps=1e-4, x0=cold, return_info=True)
    assert (first.iterations > 5, second.iterations) == (True, 0)
    for got in (warm, gauss(x).solve(b, alpha=0.5, x0=[1.0] * 80)):
        assert_matches(got, exact(x.cpu(), b.cpu(), 0.5), 1e-4)
    assert_matches(torch.autograd.grad(warm.sum(), b)[0], exact(x.cpu(), torch.ones(80), 0.5), 1e-3)
    with pytest.raises(ValueError, match=r"x0 has the shape \(80, 1\), and the solution \(80,\)"):
        gauss(x).solve(b, x0=cold[:, None])


def test_the_gradient_of_a_system_that_is_not_symmetric(engine):
    leaves = [t.requires_grad_() for t in (torch.randn(90, 19) / 2, 1 + torch.rand(90, 1) / 2, torch.randn(90, 2))]
    x, scale, b = (leaf.to(engine.device) for leaf in leaves)
    got = (gauss(x) * Vj(scale)).solve(b, alpha=1.0, engine=engine.name)
    x, scale, b = (leaf.double() for leaf in leaves)
    want = torch.linalg.solve((-(x[:, None] - x).square().sum(-1)).exp() * scale.T + torch.eye(90), b)
    got, want = (torch.autograd.grad(result.sin().sum(), leaves) for result in (got, want))
    assert_matches(got, tuple(gradient.double() for gradient in want), 1e-4)


def test_a_cotangent_that_overflowed_goes_on_as_nan():
    b = torch.randn(20, 1, requires_grad=True)
    (gauss(torch.randn(20, 2)).solve(b, alpha=1.0).sum() * torch.inf).backward()
    assert b.grad.isnan().all()


def test_the_progress_bar(capsys):
    gauss(torch.randn(20, 2)).solve(torch.randn(20, 1), alpha=1.0)
    assert not capsys.readouterr().err
    gauss(torch.randn(20, 2)).solve(torch.randn(20, 1), alpha=1.0, progress=True)
    assert "residual=" in capsys.readouterr().err


def test_the_torch_engine_forms_its_operands_once():
    with mock.patch.object(tiles, "hoist", wraps=tiles.hoist) as hoist:
        _, count = products(lambda: gauss(torch.randn(50, 19) / 4).solve(torch.randn(50, 1), alpha=1.0, engine="torch"))
    assert count > 3
    assert hoist.call_count == count + 1


@needs_gpu
@pytest.mark.parametrize("width", [1, 20])
def test_points_are_packed_once(width):
    x, b = torch.randn(500, 19, device="cuda") / 4, torch.randn(500, width, device="cuda")
    with mock.patch.object(operands, "lay_out", wraps=operands.lay_out) as lay_out:
        gauss(x).solve(b, alpha=1.0)
    packs = [
        sum(isinstance(s.layout, PackedLayout) for axes in range(3) for _, s in c.args[0].preparation.stores(axes))
        for c in lay_out.call_args_list
    ]
    assert len(packs) > 3
    assert packs == [2] + [0] * (len(packs) - 1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda k, b: k.solve(b[:3]), "4 and 3 rows"),
        (lambda k, b: k[:, :3].solve(b), "4 rows and 3 columns"),
        (lambda k, b: k.solve(Vi(b) * 2), "a variable"),
        (lambda k, b: (k * Vj(0, 3)).solve(b, var=Vj(0, 3)), "sizes 3, 3 and 2"),
        (lambda k, b: k.solve(b, alpha=torch.ones(3, 1)), r"alpha of shape \(3, 1\)"),
        (lambda k, b: k.solve(b, eps=-1), "relative tolerance"),
        (lambda k, b: k.solve(b, max_iter=0), "max_iter is an integer"),
        (lambda k, b: k.solve(b, preconditioner="jacobi"), "'pivoted_cholesky'"),
        (lambda k, b: k.solve(b, preconditioner=lambda r: r[:2]), r"shape that it is given, \(4, 2\)"),
        (lambda k, b: (k * [1.0, 2.0]).solve(b, preconditioner="pivoted_cholesky"), "scalar kernel"),
        (lambda k, b: KernelSolve("x", ["x = Vi(2)"], "b")(b), "'b' is none of the aliases x"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call(gauss(torch.rand(4, 2)), torch.rand(4, 2))


@pytest.mark.parametrize("scale", [1e-7, torch.nan])
def test_tiny_and_faulty_right_sides_on_every_engine(engine, scale):
    x = torch.eye(3, 16, device=engine.device)
    kernel, b = (-Vi(x).sqdist(Vj(x))).exp(), scale * torch.tensor([1.0, 2, 3], device=engine.device)
    if scale == 1e-7:
        want = torch.linalg.solve(kernel.to_dense().double(), b.double()).cpu()
        assert_matches(kernel.solve(b, engine=engine.name), want, 1e-5)
    else:
        with pytest.raises(torch.linalg.LinAlgError, match=r"after \d+ iterations with a relative residual of nan"):
            kernel.solve(b, engine=engine.name)


def test_a_kernel_that_is_not_square_is_refused_as_such():
    with pytest.raises(ValueError, match="square kernel, and this one has 5 rows and 7 columns"):
        (Vi(torch.ones(5, 2)) | Vj(torch.ones(7, 2))).solve(torch.ones(7))
