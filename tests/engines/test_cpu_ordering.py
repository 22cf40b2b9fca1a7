"""The order and the tree of boxes that a CPU's walk takes."""

from unittest import mock

import numpy as np
import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.formulas.graph import COLUMN
from redux.runtime.cpu import backend, ordering

from ..support.walking import always_walking


@pytest.mark.parametrize("count", [1, 2, 17, 5000])
@pytest.mark.parametrize(("bits", "varying"), [(24, 24), (40, 3), (62, 62), (62, 9), (62, 0)])
def test_keys_are_ordered_as_by_a_stable_sort(count, bits, varying):
    """If only the lowest bits vary, the second sort is needed. Only short runs of close keys may be left unsorted."""
    keys = np.random.default_rng(0).integers(2**varying, size=(3, count)) | 1 << bits - 1
    found, want = ordering.sorting_order(keys, bits), keys.argsort(kind="stable")
    assert np.array_equal(np.sort(found), np.sort(want))
    assert np.abs(found.argsort() - want.argsort()).max() < (16 if (count, varying) == (17, 9) else 1)


def test_tight_clusters_far_apart_are_ordered_within():
    """A cluster is as wide as a cell of the grid that the first sort sees."""
    x = torch.randn(5, 3).repeat(40_000, 1) + 1e-4 * torch.randn(200_000, 3)
    assert Vi(x).sqdist(Vj(x)).explain("Kmin", K=4, backend="CPU").visited_share < 0.05


@pytest.mark.parametrize("columns", [2, 32, 33, 1024, 1025, 5000])
@pytest.mark.parametrize(("features", "dtype"), [(1, torch.float32), (3, torch.float64), (37, torch.float32)], ids=str)
def test_each_box_is_that_of_its_columns(columns, features, dtype):
    x, y = torch.randn(2, 5, 1, features, dtype=dtype), torch.randn(2, 1, columns, features, dtype=dtype)
    b = torch.rand(1, 1, columns, 1, dtype=dtype)  # both batches share it
    y[0, 0, -1, 0], y[1, 0, 0, -1] = torch.nan, torch.inf
    with always_walking(), mock.patch.object(backend, "launch", wraps=backend.launch) as launch:
        ((-LazyTensor(x).sqdist(y)).exp() * LazyTensor(b)).sum(2)
    layout, _, _, inputs, _, _, tree = launch.call_args.args
    order = tree["column_order"].long()
    assert torch.equal(order.sort().values, torch.arange(columns).expand(2, -1))
    ordered = torch.cat([y[:, 0], b[0].expand(2, -1, -1)], 2).take_along_dim(order[..., None], 1)
    assert bool(layout.shells) == (features == 37)
    if layout.shells:  # the distances from the centres come last, and are boxed too
        ordered = torch.cat([ordered, inputs[-1]], 2)
    of_columns = [tensor for node, tensor in zip(layout.inputs, inputs, strict=True) if node.axes == COLUMN]
    torch.testing.assert_close(torch.cat(of_columns, 2), ordered, rtol=0, atol=0, equal_nan=True)
    for node in range(1, 2 << tree["depth"]):
        length = layout.leaf << tree["depth"] + 1 - node.bit_length()
        first = min(node * length - (layout.leaf << tree["depth"]), columns - 1)
        own = ordered[:, first : first + length]
        box = torch.cat([own.amin(1), own.amax(1)], 1)
        torch.testing.assert_close(tree["boxes"][:, node], box, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(tree["lowest_columns"][:, node].long(), order[:, first : first + length].amin(1))


@pytest.mark.parametrize("norm", [lambda d: d.norm2(), lambda d: d.abs().sum(-1)], ids=["euclidean", "manhattan"])
def test_the_probe_takes_a_gradient_with_poles(norm):
    x = torch.rand(5000, 3, requires_grad=True)
    got, want = (
        torch.autograd.grad((-100 * norm(Vi(x) - Vj(x))).exp().sum(1, skip=skip).sum(), x)[0] for skip in (True, False)
    )
    assert torch.allclose(got, want, rtol=1e-4, atol=1e-3)
