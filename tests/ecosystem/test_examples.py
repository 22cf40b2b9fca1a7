"""Every program in examples/, run as a user runs it, against a reference in float64 that does not use redux."""

import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import r2_score

from redux.runtime import dispatch

from ..support.contract import assert_holds
from ..support.dense import assert_matches

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def python(code, *arguments, folder):
    """What the code prints, in a process of its own: it may change the process, as by standing in for PyKeOps."""
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": search, "PYTHONUTF8": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, cwd=folder, env=variables, encoding="utf-8")


def on_host(value):
    """Tensors become arrays, of float64 if they held floats. What is no data becomes None."""
    if isinstance(value, torch.Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    return value if isinstance(value, int | float | str | slice) else None


def record(path):
    """Runs an example, and saves its variables, and the reductions that reached an engine."""
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        names = runpy.run_path(path, run_name="__main__")
    variables = {name: on_host(value) for name, value in names.items() if not name.startswith("_")}
    calls = [call.args for call in run.call_args_list]
    variables["devices"] = {problem.tensors[0].device.type for _, problem, *_ in calls}
    variables["reductions"] = {(problem.rows, problem.columns, options.is_gradient) for _, problem, options in calls}
    Path("variables.pickle").write_bytes(pickle.dumps(variables))


def error(got, exact):
    assert np.shape(got) == np.shape(exact)
    return np.linalg.norm(np.subtract(got, exact)) / np.linalg.norm(exact)


def assert_close(got, exact, tolerance):
    """The arrays agree in norm and in each row."""
    assert_matches(torch.tensor(got), torch.tensor(np.asarray(exact)), tolerance)


def check_attention(run):
    padded = np.pad(run.noisy, [(run.PATCH // 2,), (run.PATCH // 2,), (0,)], mode="reflect")
    patches = sliding_window_view(padded, (run.PATCH, run.PATCH), (0, 1)).reshape(run.SIDE**2, -1)
    positions = np.argwhere(np.ones((run.SIDE, run.SIDE)))
    rows = [run.row * run.SIDE + run.column, *range(0, len(patches), 13)]
    mismatch = np.maximum(cdist(patches[rows], patches, "sqeuclidean") / patches.shape[1] - 2 * run.NOISE**2, 0)
    weights = softmax(-mismatch / run.TEMPERATURE - cdist(positions[rows], positions) / run.REACH, axis=1)
    assert_close(run.denoised.reshape(-1, 3)[rows], weights @ run.noisy.reshape(-1, 3), 1e-5)
    assert error(run.weights.ravel(), weights[0]) <= 1e-5  # this is a single row of the matrix
    assert run.after == pytest.approx(-10 * np.log10(np.mean((run.denoised - run.clean) ** 2)), rel=1e-5)
    assert run.after > run.before + 5
    assert f"to {run.after:.1f} dB" in run.output


def check_clean_scan(run):
    exact = KDTree(run.scan).query(run.scan[::97], run.NEIGHBOURS + 1)[0][:, 1:]
    np.testing.assert_allclose(run.distances[::97], exact, rtol=1e-6)
    rows = slice(None, None, len(run.kept) // 50)
    weights = softmax(-cdist(run.kept[rows] / run.WIDTH, run.kept / run.WIDTH, "sqeuclidean") / 2, axis=1)
    assert_close(run.smoothed[rows], weights @ run.kept[:, 2], 1e-5)
    assert run.is_kept[run.spread < 2 * run.NOISE].mean() > 0.97
    assert run.errors["Smoothed"] < run.errors["Without strays"] < run.errors["Scan"] / 5
    assert f"to {run.errors['Smoothed']:.1%}" in run.output


def check_colour_transfer(run):
    """Of the plans of this form, only the optimal one has both marginals."""
    squares = cdist(run.x, run.y, "sqeuclidean")
    plan = np.exp(run.u + run.v.T - squares / run.EPSILON)
    np.testing.assert_allclose(plan.sum(0), 1 / run.SAMPLES, rtol=1e-4)
    np.testing.assert_allclose(plan.sum(1), 1 / run.SAMPLES, rtol=1e-4)
    assert run.cost == pytest.approx((plan * squares).sum(), rel=1e-5)
    weights = softmax(run.v.T - cdist(run.source.reshape(-1, 3)[::17], run.y, "sqeuclidean") / run.EPSILON, axis=1)
    assert_close(run.recoloured.reshape(-1, 3)[::17], weights @ run.y, 1e-5)
    assert f"cost {run.cost:.4f}" in run.output


def check_fit_bandwidth(run):
    def probabilities(part, log_width):
        squares = torch.tensor(cdist(run.images[part], run.images[run.known], "sqeuclidean"))
        return (-squares / (2 * log_width.exp() ** 2)).softmax(1) @ votes[run.known]

    votes = torch.tensor(run.votes)
    log_width = torch.tensor(np.log(run.widths[0]), requires_grad=True)
    optimiser = torch.optim.Adam([log_width], lr=run.RATE)
    for width in run.widths[1:]:
        optimiser.zero_grad()
        (probabilities(run.tuning, log_width) - votes[run.tuning]).square().mean().backward()
        optimiser.step()
        assert width == pytest.approx(log_width.exp().item(), rel=1e-4)
    guesses = probabilities(run.test, log_width).argmax(1).numpy()
    assert run.accuracies[-1] == pytest.approx(np.mean(guesses == run.labels[run.test]))
    assert run.accuracies[0] < 0.95 < run.accuracies[-1]
    assert f"to {run.accuracies[-1]:.1%}" in run.output


def check_gaussian_process(run):
    """Training draws random probes on the device, so the posterior is that of the parameters which it found."""

    def exact(kernel):
        return GaussianProcessRegressor(kernel, optimizer=None).fit(run.x[run.train], run.y[run.train])

    known, unseen = len(run.y[run.train]), len(run.y[run.test])
    assert {(known, known, False), (known, known, True), (unseen, known, False)} <= run.reductions
    fitted = exact(run.scale * RBF(run.lengths) + WhiteKernel(run.noise))
    mean, deviation = fitted.predict(run.x[run.test], return_std=True)
    # Both come from GPyTorch's conjugate gradients, which bound only the norm of a residual.
    assert error(run.mean, mean) <= 1e-4
    assert error(run.deviation, deviation) <= 1e-4
    untrained = exact(np.log(2) * RBF(run.FIRST_LENGTH) + WhiteKernel(np.log(2)))  # GPyTorch starts at softplus(0)
    assert fitted.log_marginal_likelihood_value_ > untrained.log_marginal_likelihood_value_
    assert run.explained == pytest.approx(r2_score(run.y[run.test], mean), abs=1e-3)
    assert run.explained > 0.5
    assert f"is {run.explained:.2f}" in run.output


def check_kernel_ridge(run):
    def kernel(rows):
        return np.exp(-cdist(run.positions[rows], run.positions[run.known]) / run.LENGTH)

    mean, rows = run.colours[run.known].mean(0), run.hidden[:2000]
    ridge = KernelRidge(alpha=run.RIDGE, kernel="precomputed").fit(kernel(run.known), run.colours[run.known] - mean)
    assert error(run.predicted[rows], mean + ridge.predict(kernel(rows))) <= 1e-5

    def prediction(x, y, weights, mean):
        distances = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
        return [mean + (-distances / run.LENGTH).exp() @ weights]

    # The solver bounds only the norm of its residual, so the rows are judged with the weights that it found.
    arrays = run.positions[rows], run.positions[run.known], run.weights, run.mean
    assert_holds([torch.tensor(run.predicted[rows]).float()], prediction, list(map(torch.tensor, arrays)))
    explained = r2_score(run.colours[run.hidden], run.predicted[run.hidden], multioutput="variance_weighted")
    assert run.explained == pytest.approx(explained, abs=1e-4)
    assert run.explained > 0.85
    assert f"{run.explained:.1%}" in run.output


def check_kmeans(run):
    """A pixel midway between two centres may go to either, so the two runs need not agree on every label."""
    nearest = run.nearest.ravel()
    assert_close(run.centres, [run.pixels[nearest == k].mean(0) for k in range(run.COLOURS)], 1e-5)
    first = cdist(run.pixels, run.start, "sqeuclidean").min(1)
    assert run.errors[0] == pytest.approx(np.sqrt(first.mean()), rel=1e-5)
    exact = KMeans(run.COLOURS, init=run.start, n_init=1, max_iter=run.STEPS - 1, tol=0).fit(run.pixels)
    assert run.errors[-1] == pytest.approx(np.sqrt(exact.inertia_ / len(run.pixels)), rel=1e-3)
    assert np.mean(nearest == exact.labels_) > 0.99
    assert f"to {run.errors[-1]:.1f}" in run.output


def check_nearest_neighbours(run):
    """Distances between integer pixels are exact, ties included. Cosines are rounded, and may swap where they tie."""
    assert len(run.neighbours) == 4
    for metric, found in run.neighbours.items():
        exact = cdist(run.images, run.images, "cityblock" if metric == "manhattan" else metric)
        np.fill_diagonal(exact, np.inf)
        order = exact.argsort(kind="stable")[:, : run.NEIGHBOURS]
        smallest = np.take_along_axis(exact, order, 1)
        np.testing.assert_allclose(run.distances[metric], smallest, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(np.take_along_axis(exact, found, 1), smallest, rtol=0, atol=1e-6)
        assert metric == "cosine" or np.array_equal(found, order)
        accuracy = np.mean([np.bincount(votes).argmax() for votes in run.labels[found]] == run.labels)
        assert accuracy > 0.97
        assert f"{metric}: {accuracy:.1%}" in run.output


def check_periodic_forces(run):
    """The path of the atoms is chaotic, so only the forces at its end can be compared."""
    tree = KDTree(run.atoms % run.BOX, boxsize=run.BOX)
    i, j = tree.query_pairs(run.CUTOFF, output_type="ndarray").T
    gaps = run.atoms[i] - run.atoms[j]
    gaps -= run.BOX * np.round(gaps / run.BOX)
    squares = np.square(gaps).sum(1, keepdims=True)
    pushes = (48 / squares**7 - 24 / squares**4) * gaps
    exact = np.zeros_like(run.atoms)
    np.add.at(exact, np.concatenate([i, j]), np.concatenate([pushes, -pushes]))
    # In float32, a pair that lies at the cutoff may fall on its other side, and changes two forces by 0.04.
    is_clear = np.ones(len(exact), bool)
    is_clear[list({*np.ravel([*tree.query_pairs(run.CUTOFF + 2e-5) - tree.query_pairs(run.CUTOFF - 2e-5)])})] = False
    assert is_clear.mean() > 0.99
    assert error(run.forces[is_clear], exact[is_clear]) <= 1e-4
    assert error(-run.gradient[is_clear], exact[is_clear]) <= 1e-5
    assert run.energy == pytest.approx((4 / squares**6 - 4 / squares**3).sum(), rel=1e-5)
    least, most = (
        tree.query_ball_point(tree.data, run.BOND + slack, return_length=True) - 1 for slack in (-1e-6, 1e-6)
    )
    assert ((least <= run.counts) & (run.counts <= most)).all()
    assert run.frozen > 0.2
    assert f"{run.frozen:.0%} have" in run.output


def check_shortest_paths(run):
    edges = cdist(run.images, run.images) ** 4
    exact = shortest_path(edges, "D", indices=run.GOALS)
    np.testing.assert_allclose(run.costs, exact.T, rtol=1e-5)
    for path, start, goal, costs in zip(run.paths, run.STARTS, run.GOALS, exact, strict=True):
        assert (path[0], path[-1]) == (start, goal)
        assert edges[path[:-1], path[1:]].sum() == pytest.approx(costs[start], rel=1e-5)
        assert f"{len(path) - 1} steps cost {costs[start]:.0f}, and one leap {edges[start, goal]:.0f}" in run.output


CHECKS = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}


def test_every_example_has_a_check():
    assert {path.stem for path in EXAMPLES} == set(CHECKS)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_is_right(path, tmp_path):
    check = CHECKS[path.stem]
    output = python(f"from {__name__} import record; record({str(path)!r})", folder=tmp_path)
    run = SimpleNamespace(**pickle.loads((tmp_path / "variables.pickle").read_bytes()), output=output)
    assert run.devices == {"cuda" if torch.cuda.is_available() else "cpu"}
    check(run)
    with Image.open(tmp_path / f"{path.stem}.png") as picture:
        assert picture.convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_is_in_the_gallery(path):
    (picture,) = (path.parent / "pictures").glob(f"{path.stem}.*")
    gallery = (path.parent / "README.md").read_text(encoding="utf-8")
    assert f"]({path.name})" in gallery
    assert f"](pictures/{picture.name})" in gallery
    assert picture.stat().st_size <= 80_000
