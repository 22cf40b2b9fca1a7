"""What users of tensors reach for: `torch.sum`, look-ups in tables, `detach` and one-sided clamps."""

import itertools
import pickle

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj

from ..support.dense import assert_matches


@pytest.mark.parametrize("features", [1, 3])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_torch_sum_takes_the_axes_of_the_shape(device, batch, features, keepdim):
    x, y = torch.rand(*batch, 4, 1, features, device=device), torch.rand(*batch, 1, 5, features, device=device)
    lazy, dense = LazyTensor(x) * LazyTensor(y), (x.double() * y).cpu().squeeze(-1)
    points = {len(batch), len(batch) + 1}
    subsets = [each for n in (1, 2, 3) for each in itertools.combinations(range(dense.dim()), n) if points & {*each}]
    for dim in [*subsets, tuple(range(-dense.dim(), 0)), *points, -2]:
        got, want = torch.sum(lazy, dim, keepdim), dense.sum(dim, keepdim)
        assert got.shape == want.shape
        assert_matches(got, want, 1e-6)
    assert_matches(torch.sum(lazy), dense.sum(), 1e-6)


def test_torch_sum_over_the_features_is_a_formula():
    x = torch.rand(4, 3)
    assert_matches(torch.sum(Vi(x) * Vj(x), dim=-1).to_dense(), x.double() @ x.double().T, 1e-6)


CALLS = {
    "a tensor's where": lambda k, t: t.where(k > 0.3, k),
    "a tensor's where, by keywords": lambda k, t: t.where(condition=k > 0.3, other=k),
    "where": lambda k, t: torch.where(other=t, condition=k > 0.3, input=k),
    "exp": lambda k, t: torch.exp(input=k),
    "sub": lambda k, t: torch.sub(other=k, input=t),
    "minimum": lambda k, t: torch.minimum(k, other=t),
    "pow": lambda k, t: torch.pow(k, exponent=3),
    "clamp": lambda k, t: torch.clamp(input=k, min=0.3),
    "cat": lambda k, t: torch.cat(tensors=[k, k], dim=-1),
    "cat, from a tensor on": lambda k, t: torch.concat(
        [t if isinstance(k, LazyTensor) else t.expand_as(k), k], axis=-1
    ),
    "add": lambda k, t: torch.add(t, k, alpha=2),
    "sub, scaled": lambda k, t: torch.sub(k, t, alpha=0.5),
    "div": lambda k, t: torch.div(k, t, rounding_mode=None),
    "exp, with no out": lambda k, t: torch.exp(k, out=None),
    "max": lambda k, t: torch.max(k, t) * torch.min(t, k),
    "softplus": lambda k, t: torch.nn.functional.softplus(k, 2, 0.5),
    "clamp, by tensors": lambda k, t: torch.clamp(k, t, t.flip(0)),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_operands_keep_their_roles(name, is_compiled):
    x, y, t = torch.rand(4, 1, 2), torch.rand(1, 5, 2), torch.rand(2)

    def total(x, y, t):
        return CALLS[name](LazyTensor(x) * LazyTensor(y), t).sum(1)

    torch.compiler.reset()
    run = torch.compile(total, backend="aot_eager", fullgraph=True) if is_compiled else total
    assert_matches(run(x, y, t), CALLS[name](x.double() * y, t.double()).sum(1), 1e-6)


def test_tables_and_their_gradients(device):
    tables = [torch.rand(shape, device=device, requires_grad=True) for shape in [(3, 4), (3, 4, 2), (4,)]]
    rows, columns = torch.randint(-3, 3, (30, 1), device=device), torch.randint(4, (50, 1), device=device)
    weights = torch.rand(50, 1, device=device)

    def total(i, j, weight, vector):
        pair, wide, line = tables
        return ((vector(pair[i, j] * line[j] + pair[1, (i + j) % 4]) + wide[i, j] ** 2) * weight).sum(1)

    got = total(Vi(rows), Vj(columns), Vj(weights), lambda each: each)
    want = total(rows, columns.T, weights.double(), lambda each: each[..., None])
    assert_matches(got, want.cpu(), 1e-6)
    found, wanted = (torch.autograd.grad(each.square().sum(), tables) for each in (got, want))
    assert_matches(found, tuple(each.double().cpu() for each in wanted), 1e-5)


def test_a_table_between_compiled_graphs():
    table, types = torch.rand(3, 3), torch.randint(3, (9, 1))
    compiled = torch.compile(lambda table: (2 * table)[Vi(types), Vj(types)].sum(1), backend="aot_eager")
    torch.testing.assert_close(compiled(table), 2 * table[types, types.T].sum(1, keepdim=True))


def test_a_table_gives_only_the_entry_asked_for_and_nan_for_no_entry():
    table, indices = torch.tensor([torch.inf, 2, torch.nan]), torch.tensor([0, 1, 3, -4, 0.5, torch.nan])
    got = (table[Vi(indices[:, None])] * Vj(torch.ones(2, 1))).sum(1)[:, 0]
    torch.testing.assert_close(got, torch.tensor([torch.inf, 4, *[torch.nan] * 4]), equal_nan=True)


def test_a_table_of_bools_is_a_mask(device):
    allowed, types = (torch.rand(3, 3) < 0.5).to(device), torch.randint(3, (20, 1), device=device)
    x = torch.rand(20, 1, device=device)

    def logic(looked_up, is_near):
        return [looked_up | is_near, looked_up & is_near, ~looked_up ^ is_near]

    got = logic(allowed[Vi(types), Vj(types)], Vi(x) < Vj(x))
    for found, wanted in zip(got, logic(allowed[types, types.T], x < x.T), strict=True):
        assert found.sum(1).equal(wanted.sum(1, keepdim=True).float())


@pytest.mark.parametrize("offset", [2**24, -(2**40), 2**62])
def test_a_table_of_integers_is_exact(device, offset):
    table, types = offset + torch.randint(5, (3, 4), device=device), torch.randint(-3, 3, (20, 1), device=device)
    others = offset + torch.randint(5, (20, 1), device=device)

    def results(entries, others):
        return [entries == others, entries - others, entries % 7]

    got = results(table[Vi(types), Vj(types)], Vj(others))
    for found, wanted in zip(got, results(table[types, types.T], others.T), strict=True):
        assert found.sum(1).equal(wanted.sum(1, keepdim=True).float())
    missing, others = table[Vi(types), torch.tensor(4)], Vj(others)
    for formula in (missing - others, missing % 5 + others, missing * 3 - others, missing.maximum(others) - others):
        assert formula.sum(1).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_view_of_a_matrix_is_held_by_reference(dtype):
    x, whole, types = torch.rand(4, 3), torch.rand(3, 5, dtype=dtype, requires_grad=True), torch.tensor([[0], [1]])
    product, entries = Vi(x) @ whole[:, :2], whole.real[:2].T[Vi(types), Vj(types)]
    with torch.no_grad():
        whole += 1
    torch.testing.assert_close(product.to_dense()[:, 0], x.to(dtype) @ whole[:, :2])
    torch.testing.assert_close(entries.to_dense(), whole.real[:2, :2].T)
    (gradient,) = torch.autograd.grad(product.sum(0).real.sum(), whole)
    torch.testing.assert_close(gradient[:, 0].real, x.sum(0))
    deferred = product.real.sum(0, call=False) if product.is_complex else product.sum(0, call=False)
    torch.testing.assert_close(deferred.callfun(*product.variables), product.sum(0).real)
    restored = pickle.loads(pickle.dumps(Vi(x) @ whole.detach()[:, :2]))
    torch.testing.assert_close(restored.to_dense(), product.to_dense())


@pytest.mark.parametrize("as_bound", [float, torch.tensor])
@pytest.mark.parametrize(("low", "high"), [(1.0, -1.0), (torch.nan, 1.0), (0.0, torch.nan), (-1.0, 1.0)])
def test_bounds_that_cross_or_are_nan(engine, as_bound, low, high):
    x = torch.tensor([[-2.0], [0], [2], [torch.nan]]).expand(-1, 9).to(engine.device)
    got = (Vi(x) | Vj(torch.eye(9).to(x)[:1])).clamp(as_bound(low), as_bound(high)).sum(1, engine=engine.name)
    want = x[:, :1].clamp(torch.tensor([low]).to(x), torch.tensor([high]).to(x))
    torch.testing.assert_close(got, want, equal_nan=True)


def test_one_bound_of_nan():
    x = Vi(torch.ones(2, 1))
    assert x.clamp(min=torch.nan).to_dense().isnan().all() and x.clamp(max=x * torch.nan).to_dense().isnan().all()


@pytest.mark.parametrize("rows", [[2, -1], torch.tensor([2, -1])], ids=["list", "tensor"])
def test_a_selection_stays_in_one_graph(rows):
    x = torch.rand(5, 2)
    total = torch.compile(lambda x: (Vi(x) | Vj(x))[rows, :].sum(1), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(total(x), (x[rows] @ x.T).sum(1, keepdim=True))


def test_a_parameter_for_each_batch():
    scales = torch.rand(2, 1, 1, 3)
    torch.testing.assert_close((Pm(scales) * Vj(torch.ones(4, 1))).sum(2), 4 * scales[:, 0])


def test_complex_results_of_bfloat16_data():
    x = torch.rand(3, 1).bfloat16()
    waves, want = (Vi(x) * Vj(x)).exp1j(), (1j * x.float() * x.T).exp()
    torch.testing.assert_close((waves.to_dense(), waves.sum(1)[:, 0]), (want, want.sum(1)), atol=0, rtol=2**-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_no_gradient_flows_through_a_detached_formula(device, dtype):
    x = torch.rand(6, 1, device=device, dtype=dtype, requires_grad=True)
    lazy, dense = Vi(x) * Vj(x), x * x.T
    got, want = (torch.autograd.grad((k * k.detach()).sum(1).real.sum(), x)[0] for k in (lazy, dense))
    torch.testing.assert_close(got, want)
    assert lazy.device == x.device and Vi(0, 3).device is None


def test_clamps_and_powers_by_pytorchs_names():
    x = torch.randn(6, 1)

    def formula(k):
        return k.clamp(min=0).pow(2) + k.clamp(max=0.1) + k.clamp(-0.2, max=0.3) + k.clamp(None, 0) + x[0] % (k + 99)

    torch.testing.assert_close(formula(Vi(x) * Vj(x)).to_dense(), formula(x * x.T))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda k: k * torch.ones(4, 5), ValueError, "values for each pair"),
        (lambda k: k * torch.ones(4, 5, 1), ValueError, "values for each pair"),
        (lambda k: torch.sum(k, (0, -2)), ValueError, "distinct axes"),
        (lambda k: torch.sum(k, 2), ValueError, "distinct axes"),
        (lambda k: torch.sum(k * Vi(0, 1)), TypeError, "all its data"),
        (lambda k: torch.exp(k, out=torch.ones(1)), TypeError, "takes no out"),
        (lambda k: torch.div(k, 2, rounding_mode="floor"), ValueError, "no rounding_mode"),
        (lambda k: torch.cat([k, k]), ValueError, "the last axis"),
        (lambda k: torch.ones(2, 4) @ (k * Vi(0, 1)), TypeError, "all its data"),
        (lambda k: k.clamp(), TypeError, "min, max or both"),
        (lambda k: k.clamp(0, min=1), TypeError, "twice"),
        (lambda k: k.gelu("fast"), ValueError, "'none' or 'tanh'"),
        (lambda k: k.cross(k), ValueError, "3 features"),
        (lambda k: torch.ones(3)[k.concat(k)], ValueError, "one number for each pair"),
        (lambda k: torch.ones(3, 3)[:, k], IndexError, "LazyTensors or integers"),
        (lambda k: torch.ones(99, 99)[k, k], ValueError, "4,096 entries"),
        (lambda k: (k * Vi(0, 1)).detach(), ValueError, "placeholders"),
    ],
)
def test_errors_name_their_cause(call, kind, words):
    with pytest.raises(kind, match=words):
        call(Vi(torch.ones(4, 1)) * Vj(torch.ones(5, 1)))
