"""On a CPU, a walk also bounds long distances and dot products by the points' distances from a few centres."""

from functools import partial
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj, cluster
from redux.codegen.cpu.layout import layout
from redux.formulas.accuracy.intervals import Interval
from redux.formulas.analysis.plan import exactly
from redux.formulas.graph import COLUMN
from redux.formulas.reductions import Reduction
from redux.formulas.variables import variables
from redux.runtime.aten.evaluate import evaluate
from redux.runtime.cpu import cells, compiler

from ..support import decaying
from ..support.decaying import HOSTILE, SUMS, clusters, sheet
from ..support.walking import always_walking
from .test_skipping import UNSKIPPED, assert_same, check_sum

PLAIN = UNSKIPPED["cpu"]
FEATURES = 40
RANKED = {
    "euclidean": lambda x, y, s: x.sqdist(y),
    "reversed": lambda x, y, s: ((y - x) * (y - x)).sum(-1),
    "divided": lambda x, y, s: (((x - y) / s) ** 2).sum(-1),
    "multiplied": lambda x, y, s: (s[0] * (x - y)).sqnorm2(),
    "manhattan": lambda x, y, s: (x - y).abs().sum(-1),
    "chebyshev": lambda x, y, s: ((x - y) * s).abs().max(-1),
    "dot": lambda x, y, s: -(x | y),
}


@pytest.fixture
def shares():
    """Every walk of the test must have had its tables."""
    with always_walking() as seen, mock.patch.object(cells, "tables", wraps=cells.tables) as tables:
        yield seen
    assert tables.call_count == len(seen) > 0


def on_a_line(count, dtype):
    """The triangle inequality is an equality there, so only the margins keep the bound from passing a distance."""
    direction = torch.linspace(1, 2, FEATURES, dtype=torch.float64)
    return (torch.randn(count, 1, dtype=torch.float64) * direction).to(dtype)


@pytest.mark.parametrize("name", RANKED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-22, 0), (1e-12, 0), (6e17, 0), (1e30, 0)])
def test_the_limit_holds_for_every_pair(name, dtype, scale, offset):
    x, y = (on_a_line(60, dtype) * scale + offset for _ in range(2))
    ranked = RANKED[name](Vi(x), Vj(y), Pm(0.5 + torch.rand(FEATURES, dtype=dtype)))
    values, order = ranked.Kmin_argKmin(60, 1, **PLAIN)
    written = torch.empty_like(values).scatter_(1, order, values)

    expression = ranked._expression
    found = layout(exactly(Reduction("smallest", expression.formula)), dtype.itemsize, compiler.host(), "walking rows")
    given = [each.data.reshape(1, -1, each.size) for each in expression.bindings]
    shells, nodes = found.shells, [node for node in found.inputs if node not in found.shells.tables]
    data = {node: given[node.data[0]] for node in variables(*nodes)}
    known = dict(zip(nodes, evaluate(tuple(nodes), data, x), strict=True))
    known.update(zip(shells.tables, cells.tables(shells, known, torch.arange(16)[None], compiler.host()), strict=True))
    _, limit = shells.limit({n: Interval(n, n) for n in known if n.axes == COLUMN}, dtype.itemsize)
    pairs = {n: t[:, None] if n.axes == COLUMN else t[:, :, None] for n, t in known.items()}
    (least,) = evaluate((-limit.high if name == "dot" else limit.low,), pairs, x)
    assert not (least[0, ..., 0] > written).any()
    if (scale, offset) == (1, 0):
        assert (written - least[0, ..., 0]).median() < 1e-4 * written.abs().max()


@pytest.mark.parametrize("name", RANKED)
def test_neighbours_are_the_same_with_their_ties(shares, name):
    for kind in HOSTILE:
        ranked = decaying.build(RANKED[name], LazyTensor, sheet(200, 2000, FEATURES, kind=kind))
        assert_same(ranked.Kmin_argKmin(7, 1), ranked.Kmin_argKmin(7, 1, **PLAIN))


@pytest.mark.parametrize("name", ["gauss", "laplace", "count", "feature-bandwidths", "column-bandwidths", "forces"])
def test_sums_on_hostile_data(shares, name):
    for kind in HOSTILE:
        check_sum("cpu", SUMS[name], sheet(100, 3000, FEATURES, kind=kind))


def test_batches_ranges_and_few_points(shares):
    x, y = clusters(3 * 1500, FEATURES).view(3, 1500, -1).split([300, 1200], 1)
    blocks = torch.tensor([[0, 100], [100, 300]]), torch.tensor([[5, 700], [700, 1190]])
    scales = 0.5 + torch.rand(3, 1, 1, FEATURES)
    cases = [(x, y[:1], None), (x[:1], y[:1], None), (x[:, :2], y[:, :3], None)]
    for rows, columns, ranges in [*cases, (x, y, cluster.from_matrix(*blocks, torch.eye(2)))]:
        square = ((LazyTensor(rows[:, :, None]) - LazyTensor(columns[:, None])) * LazyTensor(scales)).sqnorm2()
        search = partial(square.Kmin_argKmin, 9, 2, ranges=ranges)
        assert_same(search(), search(**PLAIN))


def test_shells_rule_out_more_than_boxes_do():
    """Noise widens each side of a box by several deviations, but hardly a shell. Weighted sums get no shells."""
    x = 6 * torch.rand(8000, 1) + 0.4 * torch.randn(8000, 64)
    with always_walking() as seen:
        for square in (Vi(x).sqdist(Vj(x)), Vi(x).weightedsqdist(Vj(x), torch.ones(64))):
            (-square / 4).exp().sum(1)
    assert seen[0] < 0.8 * seen[1], seen
