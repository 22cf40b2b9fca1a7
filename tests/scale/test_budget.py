"""The peak of memory of a reduction under a budget."""

from functools import partial
from itertools import accumulate
from math import isnan, prod

import pytest
import torch

from redux import Vi, Vj

from ..conftest import needs_gpu
from ..support.contract import assert_holds
from ..support.dense import assert_matches, error
from .test_stream import backend, gauss


def peak_of(call, device="cuda"):
    """The result, and the most bytes that were allocated at once. On the host, those of the result do not count."""
    if device == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            result = call()
        changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        return result, max(accumulate(size for _, size in changes)) - result.nbytes
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before


# Of LazyTensors x and y, a tensor v for the columns, and options
BUDGETED = {
    "product": lambda x, y, v, **o: gauss(x, y).matvec(v[:, :1], **o),
    "wide": lambda x, y, v, **o: gauss(x, y).matvec(v, **o),
    "attention": lambda x, y, v, **o: (x | y).sumsoftmaxweight(Vj(v), 1, **o),
    "fold": lambda x, y, v, **o: (-(x - y).abs().sum(-1)).logsumexp(1, **o),
    "narrow": lambda x, y, v, **o: gauss(x[:3], y[:3]).sum(1, **o),
    "least": lambda x, y, v, **o: x.sqdist(y).min(1, **o),
    "neighbours": lambda x, y, v, **o: x.sqdist(y).Kmin(10, 1, **o),
    "many-neighbours": lambda x, y, v, **o: x.sqdist(y).Kmin(100, 1, **o),
}
ON_GPU = BUDGETED | {"torch": lambda x, y, v, **o: gauss(x, y).sum(1, engine="torch", **o)}


def squares(x, y):
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist") ** 2


# The same reductions, of dense tensors x, y and v
DENSE = {
    "product": lambda x, y, v: (-squares(x, y)).exp() @ v[:, :1],
    "wide": lambda x, y, v: (-squares(x, y)).exp() @ v,
    "attention": lambda x, y, v: (x @ y.T).softmax(1) @ v,
    "fold": lambda x, y, v: (-torch.cdist(x, y, p=1)).logsumexp(1, keepdim=True),
    "narrow": lambda x, y, v: (-squares(x[:, :3], y[:, :3])).exp().sum(1, keepdim=True),
    "least": lambda x, y, v: squares(x, y).amin(1, keepdim=True),
    "neighbours": lambda x, y, v: squares(x, y).topk(10, largest=False).values,
    "many-neighbours": lambda x, y, v: squares(x, y).topk(100, largest=False).values,
}


def clusters(rows, columns):
    """They have half of all pairs repaired, and send a search down its cascade."""
    x, y, v = (torch.randn(count, 64) / 8 for count in (rows, columns, columns))
    x[::2] += 30
    y[::2] += 30
    return x, y, v


@needs_gpu
@pytest.mark.parametrize("name", ON_GPU)
@pytest.mark.parametrize(("rows", "columns"), [(2, 600_000), (3000, 300_000), (300_000, 700)])
def test_the_budget_holds(name, rows, columns, chunks):
    """The reference is the same reduction in one piece."""
    x, y, v = clusters(rows, columns)
    run, budget = ON_GPU[name], 10**8
    found, peak = peak_of(lambda: run(Vi(x), Vj(y), v, memory=budget, backend="GPU"))
    assert peak <= budget and len(chunks) > 1
    assert_matches(found, run(Vi(x.cuda()), Vj(y.cuda()), v.cuda()).cpu().double(), 1e-5)


@pytest.mark.parametrize("name", BUDGETED)
@pytest.mark.parametrize(("rows", "columns", "factor"), [(20, 60_000, 1), (10_000, 200, 1), (900, 2000, torch.nan)])
def test_the_torch_engine_holds_a_budget_in_few_chunks(device, name, rows, columns, factor, chunks):
    """With NaN, every pair is repaired."""
    x, y, v = clusters(rows, columns)
    budget = 6e7 if device == "cpu" else 1e8
    run = partial(BUDGETED[name], factor * Vi(x), Vj(y), v, engine="torch", backend=backend(device), memory=budget)
    found, peak = peak_of(run, device)
    assert peak <= budget
    assert prod(chunks[0][:3]) >= 50_000

    exact = DENSE[name](x.double(), y.double(), v.double())
    if isnan(factor):
        assert found.shape == exact.shape and found.isnan().all()
        return
    assert_holds([found], lambda *tensors: [DENSE[name](*tensors)], [x, y, v])
    # Attention's scores reach 6e4 here, and float32 rounds those by 2e-3. So dense float32 has no small norm either.
    dense_error = error(DENSE[name](x, y, v), exact) if name == "attention" else 0
    assert error(found, exact) <= max(1e-5, 10 * dense_error)


@pytest.mark.parametrize("name", BUDGETED)
@pytest.mark.parametrize(("rows", "columns"), [(1, 120_000), (20, 60_000), (300, 30_000)])
def test_the_simd_engine_holds_a_budget(name, rows, columns, chunks):
    """The data is of a half type, so that each chunk is a copy."""
    x, y, v = (tensor.half() for tensor in clusters(rows, columns))
    run = partial(BUDGETED[name], Vi(x), Vj(y), v, engine="simd")
    found, peak = peak_of(partial(run, memory=5e6), "cpu")
    assert peak <= 5e6 and (len(chunks) > 1 or name == "narrow")
    assert_matches(found, run().double(), 2e-3)


@needs_gpu
def test_the_budget_holds_for_gradients():
    x, y = ((torch.randn(count, 64) / 8).requires_grad_() for count in (2000, 400_000))

    def gradients(x, y, **options):
        return torch.autograd.grad(gauss(Vi(x), Vj(y)).sum(1, **options).log().sum(), (x, y))

    found, peak = peak_of(lambda: gradients(x, y, memory=6e7, backend="GPU"))
    assert peak <= 6e7
    assert_matches(found, tuple(tensor.cpu().double() for tensor in gradients(x.cuda(), y.cuda())), 1e-4)
