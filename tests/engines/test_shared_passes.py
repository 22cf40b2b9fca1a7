"""Gradients that sum over the same axis share a pass. The tables of test_engines.py check their values."""

from unittest import mock

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj
from redux.codegen.cuda.hardware import GPUS
from redux.formulas.graph import COLUMN, concat, segments, variable
from redux.formulas.reductions import summation
from redux.ops import adjoints, operators
from redux.runtime.cuda.backend import CudaBackend
from redux.runtime.problem import Options

FORMULAS = {
    "gauss": lambda x, y, b, s: ((-x.sqdist(y) / s**2).exp() * b).sum(1),
    "laplace": lambda x, y, b, s: ((-x.sqdist(y).sqrt() / s).exp() * b).sum(1),
    "coulomb": lambda x, y, b, s: torch.where(x.sqdist(y) > 0, s * b / x.sqdist(y).sqrt(), 0).sum(1),
    "softmin": lambda x, y, b, s: (b[0] - x.sqdist(y) / s).logsumexp(1),
}


def gradients(name, tensors, wanted):
    """Those of the tensors with the `wanted` numbers, and the passes that they took."""
    x, y, b, s = leaves = [each.clone().requires_grad_(n in wanted) for n, each in enumerate(tensors)]
    total = FORMULAS[name](Vi(x), Vj(y), Vj(b), Pm(s))
    with mock.patch.object(operators, "run", wraps=operators.run) as run:
        return torch.autograd.grad(total, [leaves[n] for n in wanted], total.detach().cos()), run.call_count


def data(device):
    y = torch.randn(130, 3, device=device)
    return [torch.cat([y[:9], torch.randn(60, 3, device=device)]), y, torch.rand(130, 2, device=device), y.new_ones(1)]


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("wanted", "passes"), [((0, 1, 2, 3), 2), ((1, 2, 3), 1), ((0, 3), 1)])
def test_there_is_one_pass_for_each_axis(device, name, wanted, passes):
    tensors = data(device)
    together, count = gradients(name, tensors, wanted)
    assert count == passes
    for number, got in zip(wanted, together, strict=True):
        (want,), _ = gradients(name, [each.double() for each in tensors], [number])
        assert got.is_contiguous()
        torch.testing.assert_close(got.double(), want, rtol=2e-4, atol=2e-5 * want.abs().max().item())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_gradient_that_is_not_finite_leaves_the_others_alone(device, value):
    x, y, b, _ = data(device)
    b[5] = value
    y, b = y.requires_grad_(), b.requires_grad_()
    kernel = (-Vi(x).sqdist(Vj(y))).exp()
    of_y, of_b = torch.autograd.grad((kernel @ b).sum(), [y, b])
    torch.testing.assert_close(of_b, kernel.sum(0).expand(-1, 2))
    assert (~of_y.isfinite()).any(1).nonzero().tolist() == [[5]]


def test_a_variable_that_batches_share(device):
    x, y, b = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 1, 9, 1, 3), (1, 3, 1, 8, 3), (1, 1, 1, 8, 2)))
    leaves = [each.to(device).requires_grad_() for each in (x, y, b, x.new_ones(1))]
    assert torch.autograd.gradgradcheck(
        lambda x, y, b, s: ((-LazyTensor(x).sqdist(LazyTensor(y)) * Pm(s)).exp() * LazyTensor(b)).sum(3),
        leaves,
        fast_mode=True,
    )


@pytest.mark.parametrize(
    ("metric", "features", "weights", "sizes"),
    [
        ("sqdist", 3, 3, [[3], [3, 3]]),
        ("sqdist", 3, 64, [[3], [3], [64]]),  # a wide result stays a second product
        ("sqdist", 64, 1, [[64], [64, 1]]),  # as a rider
        ("sqdist", 32, 1, [[32], [32], [1]]),  # such a short product is not worth sharing
        ("sqdist", 9, 11, [[9], [11, 9]]),
        ("sqdist", 64, 64, [[64], [64], [64]]),
        ("manhattan", 64, 1, [[64], [64, 1]]),
    ],
)
def test_a_gpu_keeps_on_tiles_what_is_faster_there(metric, features, weights, sizes):
    x, y = Vi(0, features), Vj(1, features)
    distance = x.sqdist(y) if metric == "sqdist" else (x - y).abs().sum(-1)
    reduction = summation(((-distance).exp() * Vj(2, weights))._expression.formula)
    options = Options("auto", "accurate", is_gradient=True)
    passes = adjoints.shared_passes(reduction, (True,) * 3, CudaBackend(GPUS[90]), torch.float32, options)
    assert sorted([node.size for node in each.variables] for each in passes) == sorted(sizes)


def test_segments_undo_only_a_concatenation():
    parts = [variable(0, size, 1) * variable(size, size, COLUMN) for size in (3, 1, 2)]
    whole = concat(*parts)
    assert segments(whole) == parts
    for other in (whole.args[0], whole + whole.args[1], concat(parts[0], variable(1, 1, COLUMN))):
        assert segments(other) == [other]
