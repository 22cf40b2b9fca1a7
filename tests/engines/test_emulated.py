"""The GPU's kernels on the CPU (support/emulation), so that a machine without a GPU checks their logic too."""

import shutil
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.runtime import ragged, slabs
from redux.runtime.cuda import lists

from ..conftest import Engine
from ..scale import test_growth
from ..support.contract import assert_holds
from ..support.decaying import clusters, gauss
from ..support.dense import Dense
from ..support.dividing import dividing
from ..support.emulation import emulated_gpu
from ..support.walking import always_walking
from . import (
    test_accuracy,
    test_bounded,
    test_halves,
    test_labels,
    test_manhattan,
    test_matrices,
    test_nonzero,
    test_patterns,
    test_riders,
    test_shared_passes,
    test_short_functions,
    test_two_phases,
)

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"),
    test_nonzero.pytestmark,
]
# The rows stay in registers, or stream.
on_tensor_cores = pytest.mark.parametrize(
    ("engine", "features"), [("wgmma", 20), ("wgmma", 147), ("mma", 20), ("wmma", 20), ("wmma", 147)]
)


@pytest.fixture(params=[False, True], ids=["dense", "cells"])
def takes_cells(request):
    return request.param


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return tmp_path_factory.mktemp("emulated")


@pytest.fixture
def shares(libraries, takes_cells):
    with emulated_gpu(libraries), dividing() if takes_cells else nullcontext([]) as seen:
        yield seen


@on_tensor_cores
def test_a_softmin_and_its_gradient(shares, takes_cells, engine, features):
    x, y = clusters(1100, features, classes=5).split([600, 500])
    leaves = [x[:, None].requires_grad_(), y[None], torch.randn(1, 500, 1)]

    def results(wrap, options, *given):
        x, y, g = map(wrap, given)
        softmin = (g - 4 * x.sqdist(y)).logsumexp(1, **options)
        return [softmin, *torch.autograd.grad(softmin.sum(), given[0])]

    assert_holds(results(LazyTensor, {"engine": engine}, *leaves), partial(results, Dense, {}), leaves, gradients=1)
    assert len(shares) == 2 * takes_cells and all(share < 0.7 for share in shares)


@on_tensor_cores
def test_a_cloud_against_itself(shares, takes_cells, engine, features):
    x, b = clusters(700, features, classes=5), torch.rand(700, 1)
    want = gauss(Dense(x[:, None]), Dense(x[None])).array[..., 0] @ b.double()
    got = (gauss(Vi(x), Vj(x)) * Vj(b)).sum(1, engine=engine)
    torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=0)
    assert len(shares) == takes_cells and all(share < 0.7 for share in shares)


@on_tensor_cores
def test_neighbours_with_their_ties(shares, takes_cells, engine, features):
    """The points are small integers, so every distance is exact, and some have more copies than are kept."""
    points = (clusters(150, features, classes=5) * features**0.5).round()
    x, y = points[torch.randint(150, (300,))], points[torch.randint(150, (900,))]
    want = Dense(x[:, None]).sqdist(Dense(y[None])).array[..., 0].sort(stable=True)
    values, indices = Vi(x).sqdist(Vj(y)).Kmin_argKmin(5, 1, engine=engine)
    assert torch.equal(indices, want.indices[:, :5]) and torch.equal(values.double(), want.values[:, :5])
    assert len(shares) >= takes_cells


@pytest.mark.parametrize(("name", "features"), [("minkowski", 147), ("softmax", 40)])
def test_a_wide_result_in_two_phases(libraries, name, features):
    with emulated_gpu(libraries):
        test_two_phases.check(name, features, rows=40, columns=300, device="cpu")


@pytest.mark.parametrize(("features", "k", "dtype"), [(3, 20, torch.float32), (40, 64, torch.float64)])
def test_a_short_search_within_labels(libraries, features, k, dtype):
    x, y = (test_nonzero.grid_points(count, features).to(dtype) for count in (150, 900))
    with emulated_gpu(libraries):
        test_labels.assert_neighbours(x, y, k, test_labels.labels_of(150, 900, False)[0], "cpu")


@pytest.mark.parametrize("engine", ["direct", "wgmma"])
def test_a_sum_and_a_search_within_labels(libraries, engine):
    with emulated_gpu(libraries), mock.patch.object(ragged, "has_kernels", lambda _: True):
        test_labels.test_sums_and_gradients(Engine(engine, "cpu"), 19, 1, is_sorted=False)
        test_labels.test_neighbours_are_numbered_as_given(Engine(engine, "cpu"), 20)


def test_wmma_in_float64(libraries):
    x, y, b = (torch.randn(count, size, dtype=torch.float64) / 4 for count, size in ((90, 21), (200, 21), (200, 13)))
    with emulated_gpu(libraries):
        got = gauss(Vi(x), Vj(y)).matvec(b, engine="wmma")
    torch.testing.assert_close(got, gauss(Dense(x[:, None]), Dense(y[None])).array[..., 0] @ b, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "features", "is_decided"), [("mixed-units", 40, True), ("noise", 270, True), ("far-clusters", 40, False)]
)
def test_the_filter_of_manhattan_distances(libraries, name, features, is_decided):
    with emulated_gpu(libraries):
        undecided = test_manhattan.check(name, "cpu", rows=140, columns=5000, features=features, k=3)
    assert undecided < 0.1 if is_decided else undecided == 1


@pytest.mark.parametrize(
    ("engine", "name", "features"),
    [("wgmma", "gauss", 48), ("wgmma", "softmin", 147), ("mma", "cauchy", 48), ("wmma", "polynomial", 48)],
)
def test_riders_of_a_training_step(libraries, engine, name, features):
    with emulated_gpu(libraries):
        assert test_riders.check("cpu", engine, name, torch.randn(450, features)) == [1, 1]
        test_riders.check("cpu", engine, name, test_riders.CLOUDS["clusters-10"](450, features))


def test_riders_over_cells_batches_and_labels(libraries):
    with emulated_gpu(libraries):
        test_riders.check_cells("cpu", "wgmma")
        assert test_riders.check("cpu", "wgmma", "gauss", torch.randn(450, 48), wanted=(1, 2, 3)) == [2]
        test_riders.check_batches_and_labels("cpu", "wgmma")


def test_results_near_0(libraries):
    with emulated_gpu(libraries):
        test_accuracy.test_a_gradient_beside_a_stationary_distance(Engine("wgmma", "cpu"), lambda d: d * (-d).exp())
        test_accuracy.test_a_logsumexp_near_0(Engine("wgmma", "cpu"))


@test_halves.halves
def test_half_data(libraries, dtype):
    engine = Engine("wgmma", "cpu")
    with emulated_gpu(libraries):
        test_halves.test_attention_on_hard_data(engine, dtype)
        test_halves.test_values_that_are_not_finite_reach_their_own_entries(engine, dtype)
        test_halves.test_integers_keep_their_digits(engine, dtype)
        for offset in (0, 100):
            test_halves.test_the_gradients_of_attention(engine, dtype, offset)
        test_halves.check_layouts(engine, dtype)
        for name in test_halves.FORMULAS:
            test_halves.test_formulas(engine, dtype, name)


def test_digits_of_bfloat16(libraries):
    with emulated_gpu(libraries):
        test_halves.test_a_sum_of_features_keeps_its_digits(Engine("wgmma", "cpu"))
        test_halves.test_each_class_mass_of_bfloat16_keeps_its_digits(Engine("wgmma", "cpu"))


@pytest.mark.parametrize("features", [3, 7])
@pytest.mark.parametrize("name", ["gauss", "lengthscales", "cancelling", "masked"])
def test_the_bounded_form(libraries, name, features):
    check = partial(test_bounded.check, "cpu", name, with_gradients=name == "gauss", rows=40, columns=300)
    with emulated_gpu(libraries):
        is_expanded = name != "cancelling"  # which would feel it
        assert check("two-spots", features, 2.4) == is_expanded and not check("two-spots", features, 9)
        for cloud in test_bounded.CLOUDS:
            check(cloud, features, 2.8)


@pytest.mark.parametrize("features", [3, 7])
def test_the_bounded_form_beside_bad_points(libraries, features):
    with emulated_gpu(libraries):
        test_bounded.check_bad_points("cpu", features)


@pytest.mark.parametrize("name", test_shared_passes.FORMULAS)
def test_gradients_in_shared_passes(libraries, name):
    with emulated_gpu(libraries):
        test_shared_passes.test_there_is_one_pass_for_each_axis("cpu", name, (0, 1, 2, 3), 2)


def test_slabs_of_a_pattern(libraries):
    with emulated_gpu(libraries), mock.patch.object(slabs, "SLAB_BYTES", 2**15):
        test_growth.test_slabs_keep_a_pattern("cpu", None, "ranges", 0)


def test_the_kernels_of_patterns(libraries):
    with emulated_gpu(libraries):
        test_patterns.test_a_ragged_batch_is_built_as_on_the_host("cpu")
        test_patterns.test_tasks_visit_each_kept_pair_once("cpu")


@pytest.mark.parametrize("engine", ["direct", "wgmma"])
def test_a_list_of_pairs(libraries, engine):
    with emulated_gpu(libraries):
        test_nonzero.test_pairs_and_values(Engine(engine, "cpu"), "and")


@on_tensor_cores
def test_a_list_of_close_pairs_among_clusters(shares, takes_cells, engine, features):
    """Some points have so many copies at the limit that the first filter's lists overflow."""
    points = (clusters(150, features, classes=5) * features**0.5).round()
    x, y = points[torch.randint(150, (300,))], points[(150 * torch.rand(900) ** 4).long()]
    square, exact = Vi(x).sqdist(Vj(y)), test_nonzero.squares(x, y)
    limits = exact[:, :1].clamp(max=exact.kthvalue(60).values[:, None]).float()
    test_nonzero.assert_lists(square.to_sparse_csr(square < Vi(limits), engine=engine), exact < limits, exact)
    assert len(shares) >= takes_cells


def test_a_list_of_pairs_within_labels(libraries):
    with emulated_gpu(libraries):
        test_nonzero.test_within_a_pattern(Engine("wgmma", "cpu"), "labels")


def test_a_list_of_pairs_by_a_walk(libraries):
    x = test_nonzero.grid_points(700, 2, 30)
    square, exact = Vi(x).sqdist(Vj(x)), test_nonzero.squares(x, x)
    with emulated_gpu(libraries), always_walking(), mock.patch.object(lists, "by_direct", None):
        test_nonzero.assert_lists(square.to_sparse_csr(square <= 100), exact <= 100, exact)


def test_a_network_on_each_pair(libraries):
    with emulated_gpu(libraries):
        test_matrices.test_a_network_on_each_pair("cpu", (5, 33, 20, 40))


@pytest.mark.parametrize("name", test_short_functions.FUNCTIONS)
def test_a_short_function(libraries, name):
    with emulated_gpu(libraries):
        test_short_functions.check(name, "cpu")


@pytest.mark.parametrize("name", test_short_functions.BENEATH_OTHERS)
def test_subnormal_arguments_beneath_other_functions(libraries, name):
    with emulated_gpu(libraries):
        test_short_functions.check_subnormal_arguments(name, "cpu")


def test_a_stored_vector_that_a_shared_fold_reads(libraries):
    leaves = [torch.rand(size, dtype=torch.float64) + 0.5 for size in ((40, 1, 2), (1, 60, 2), (1,))]

    def gradients(wrap, options, x, y, scale):
        distance = (((wrap(y) - wrap(x)) / wrap(scale)) ** 2).sum(-1).sqrt()
        return torch.autograd.grad(distance.sum(1, **options).sum(), (x, y, scale))

    leaves = [leaf.requires_grad_() for leaf in leaves]
    with emulated_gpu(libraries):
        got = gradients(LazyTensor, {"engine": "fma"}, *leaves)
    torch.testing.assert_close(got, gradients(Dense, {}, *leaves), rtol=1e-11, atol=0)
