"""PyKeOps's options: where a reduction runs, how it accumulates, and where it writes."""

from unittest import mock

import numpy as np
import pytest
import torch

import redux.numpy
from redux import Vi, Vj
from redux.ops import request
from redux.runtime import dispatch

from ..conftest import TENSOR_ENGINE, needs_gpu
from ..support.dense import Dense, assert_matches

X, Y = torch.linspace(0, 1, 12).view(4, 3), torch.linspace(1, 2, 15).view(5, 3)
KERNEL, EXACT = Vi(X) | Vj(Y), Dense(X[:, None]) | Y[None]


def devices(call):
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        result = call()
    return result, {each.args[1].tensors[0].device.type for each in run.call_args_list}


def test_hints_are_accepted():
    hints = {"enable_chunks": False, "use_fast_math": False, "rec_multVar_highdim": 1, "dtype": "float32"}
    assert torch.equal(KERNEL.sum(1, backend="CPU", device_id=0, sum_scheme="direct_sum", **hints), KERNEL.sum(1))


@pytest.mark.parametrize(
    "options", [{"dtype_acc": "float64"}, {"use_double_acc": True}, {"sum_scheme": "kahan_scheme"}]
)
def test_wide_accumulation_survives_cancellation(device, options):
    terms = torch.tensor([1e8, 1, -1e8, 1] * 50, device=device)[:, None]
    got = (Vi(terms.new_ones(2, 1)) * Vj(terms)).sum(1, **options)
    assert (got.dtype, got.tolist()) == (torch.float32, [[100], [100]])


def test_out_holds_the_raw_reduction():
    out, weight, largest = torch.empty(4, 1), Vj(Y[:, :2]), EXACT.max(1)
    assert KERNEL.matvec(Y[:, :1], out=out) is out
    assert_matches(out, (EXACT * Y[None, :, :1]).sum(1), 1e-6)
    shifted, (values, indices) = (EXACT - largest[:, None]).exp(), EXACT.Kmin_argKmin(2, 1)
    for reduce, raw in [
        (lambda **o: KERNEL.logsumexp(1, **o), [largest, shifted.sum(1)]),
        (lambda **o: KERNEL.sumsoftmaxweight(weight, 1, **o), [largest, shifted.sum(1), (shifted * Y[:, :2]).sum(1)]),
        (lambda **o: KERNEL.argmax(1, **o), [EXACT.argmax(1).double()]),
        (lambda **o: KERNEL.Kmin_argKmin(2, 1, **o)[1], [torch.stack([values, indices], -1).flatten(1)]),
    ]:
        out = torch.empty(torch.cat(raw, -1).shape)
        assert torch.equal(reduce(out=out), reduce())
        assert_matches(out, torch.cat(raw, -1), 1e-6)


def test_out_stays_outside_the_graph():
    x, out = X.clone().requires_grad_(), torch.empty(4, 1)
    (Vi(x) | Vj(Y)).sum(1, out=out).sum().backward()
    assert not out.requires_grad
    assert_matches((out, x.grad), (EXACT.sum(1), Y.double().sum(0).expand(4, 3)), 1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: KERNEL.sum(1, backend="TPU"), "unknown backend 'TPU'.*'GPU_2D'"),
        (lambda: setattr(Vi(X), "backend", "TPU"), "unknown backend"),
        (lambda: KERNEL.sum(1, backend="GPU", device_id=99), "needs a GPU|no GPU number 99"),
        (lambda: KERNEL.sum(1, skip="no"), "skip is True or False"),
        (lambda: KERNEL.sum(1, device_id="cuda"), "device_id is the number"),
        (lambda: KERNEL.sum(1, dtype_acc="int8"), "unknown dtype_acc"),
        (lambda: KERNEL.sum(1, dtype_acc="float64", use_double_acc=True), "not both"),
        (lambda: KERNEL.min(1, sum_scheme="kahan_scheme"), "is for sums"),
        (lambda: KERNEL.sum(1, out=torch.empty(5, 1)), r"\(5, 1\).*\(4, 1\)"),
        (lambda: KERNEL.sum(1, out=torch.empty(4, 1).long()), "cannot hold"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_the_backend_attribute_is_inherited():
    x = Vi(X)
    x.backend = "GPU_1D"
    kernel = x.T.T.exp() | Vj(Y)
    assert kernel.backend == "GPU_1D"
    assert devices(lambda: kernel.sum(1, backend="CPU"))[1] == {"cpu"}


@needs_gpu
def test_host_data_runs_on_the_gpu(monkeypatch):
    monkeypatch.setattr(request.host_data, "uses_gpu", True)
    x = X.clone().requires_grad_()
    kernel = Vi(x) | Vj(Y)
    (gradient,), used = devices(lambda: torch.autograd.grad(kernel.sum(1, engine=TENSOR_ENGINE).sum(), x))
    assert (used, gradient.device.type) == ({"cuda"}, "cpu")
    assert_matches(gradient, Y.double().sum(0).expand(4, 3), 1e-6)
    for options, device in [({}, "cuda"), ({"backend": "CPU"}, "cpu"), ({"engine": "torch"}, "cpu")]:
        result, used = devices(lambda options=options: kernel.argmax(1, **options))
        assert (used, result.device.type, result.tolist()) == ({device}, "cpu", EXACT.argmax(1).tolist())
    result, used = devices(lambda: (redux.numpy.Vi(X.numpy()) | redux.numpy.Vj(Y.numpy())).sum(1))
    assert (used, type(result)) == ({"cuda"}, np.ndarray)
    square = Vi(X) | Vj(X)
    assert_matches(square.solve(X, alpha=1.0), square.solve(X, alpha=1.0, backend="CPU").double(), 1e-5)


@needs_gpu
def test_a_backend_that_is_asked_for_runs():
    result, used = devices(lambda: KERNEL.sum(1, backend="GPU_2D_host", device_id=0))
    assert (used, result.device.type) == ({"cuda"}, "cpu")
    result, used = devices(lambda: (Vi(X.cuda()) | Vj(Y.cuda())).sum(1, backend="CPU"))
    assert (used, result.device.type) == ({"cpu"}, "cuda")
