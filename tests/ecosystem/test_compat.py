"""redux under PyKeOps's names. Each program runs in its own process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from redux.compat import dense_numpy, dense_torch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """With a package that stands for the real PyKeOps on the path."""
    (tmp_path / "site" / "pykeops").mkdir(parents=True)
    (tmp_path / "site" / "pykeops" / "__init__.py").write_text("is_real = True")

    def run(script, *before, after=()):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        path = os.pathsep.join([str(ROOT), str(tmp_path / "site"), *sys.path])
        command = [sys.executable, *before, str(tmp_path / "script.py"), *after]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
        return done.returncode, done.stdout, done.stderr

    return run


def test_an_unedited_script_and_its_children(python, tmp_path):
    (tmp_path / "neighbour.py").write_text("POINTS = 3")
    script = """
        import multiprocessing, sys
        import torch
        from pykeops.torch import *
        from neighbour import POINTS

        def total(routine):
            return routine(torch.ones(POINTS, 2), backend="CPU").tolist()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(sys.argv[1:], pool.apply(total, [Genred("x", ["x = Vi(2)"])]), LazyTensor.__module__)
            sys.exit(7)
    """
    code, output, errors = python(script, "-m", "redux", "run", after=["--help", "--", "a b"])
    assert (code, output) == (7, "['--help', '--', 'a b'] [[3.0, 3.0]] redux.lazytensor\n"), errors


def test_the_names_of_the_modules(python, tmp_path):
    script = f"""
        import importlib.util, pathlib
        import redux
        redux.install_as_pykeops()
        redux.install_as_pykeops()
        import keopscore, pykeops
        from pykeops.common.gpu_utils import get_gpu_number
        from pykeops.numpy import *
        from pykeops.numpy.cluster import *
        from pykeops.numpy.utils import WarmUpGpu, np_kernel
        from pykeops.torch import ComplexLazyTensor
        from pykeops.torch.operations import KernelSolve as Solver
        from pykeops.torch.utils import torch_kernel, torchtools

        assert (pykeops.torch.LazyTensor, Solver) == (redux.LazyTensor, redux.KernelSolve)
        assert LazyTensor is redux.numpy.LazyTensor
        assert importlib.util.find_spec("pykeops") and pykeops.torch.cluster.from_matrix is redux.cluster.from_matrix
        assert (pykeops.__version__, pykeops.default_device_id, keopscore.auto_factorize) == ("2.3", 0, False)
        assert pykeops.config.gpu_available == (get_gpu_number() > 0)
        keopscore.config.config.use_cuda = False
        assert not pykeops.config.gpu_available and not redux.ops.request.host_data.uses_gpu
        pykeops.default_device_id = 3
        assert redux.ops.request.host_data.device_id == 3
        pykeops.set_verbose(False)
        assert pykeops.verbose is False

        folder = pathlib.Path({str(tmp_path)!r})
        pykeops.set_build_folder(folder)
        assert pykeops.get_build_folder() == pykeops.config.get_build_folder() == str(folder)
        for name in ("0" * 64, "mine"):
            (folder / f"{{name}}.cubin").touch()
        pykeops.clean_pykeops()
        assert [entry.name for entry in folder.glob("*.cubin")] == ["mine.cubin"]
        WarmUpGpu()
        pykeops.check_health()
    """
    code, output, errors = python(script)
    assert (code, output.count("is working")) == (0, 2), errors


def test_the_real_pykeops_is_never_shadowed(python):
    code, output, errors = python("import redux, pykeops; print(pykeops.is_real); redux.install_as_pykeops()")
    assert (code, output) == (1, "True\n")
    assert "RuntimeError: pykeops is already imported" in errors


def test_a_library_that_was_imported_too_early_is_named(python):
    code, _, errors = python("import redux, sys; sys.modules['geomloss'] = sys; redux.install_as_pykeops()")
    assert code == 0
    assert "geomloss looked for PyKeOps before" in errors


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("gaussian", lambda t: np.exp(-t)),
        ("laplacian", lambda t: np.exp(-np.sqrt(t))),
        ("cauchy", lambda t: 1 / (1 + t)),
        ("inverse_multiquadric", lambda t: (1 + t) ** -0.5),
    ],
)
def test_the_dense_kernels(kernel, function):
    x, y, q, p = (torch.rand(count, 2).double().numpy() for count in (3, 4, 3, 4))

    def want(x):
        return function(((x[:, None] - y) ** 2).sum(-1) / 1.5**2)

    np.testing.assert_allclose(dense_numpy.np_kernel(x, y, 1.5, kernel), want(x))
    np.testing.assert_allclose(dense_torch.torch_kernel(torch.tensor(x), torch.tensor(y), 1.5, kernel), want(x))
    np.testing.assert_allclose(
        dense_numpy.log_sum_exp(dense_numpy.log_np_kernel(x, y, 1.5, kernel)), np.log(want(x).sum(0))
    )
    gradient = dense_numpy.chain_rules(q, x, y, dense_numpy.grad_np_kernel(x, y, 1.5, kernel), p)
    step = np.array([1e-6, 0])
    np.testing.assert_allclose(gradient[:, 0], ((want(x + step) - want(x - step)) * (q @ p.T)).sum(1) / 2e-6, rtol=1e-6)


def test_the_other_helpers():
    x, y = np.array([[0.0, 1], [2, 3]]), np.array([[0.5, 2]])
    assert dense_numpy.differences(x, y).tolist() == [[[-0.5], [1.5]], [[-1], [1]]]
    np.testing.assert_allclose(
        dense_numpy.np_kernel_sphere(x, y, 1.5, "gaussian_oriented")[:, 0], [2.43242545, 207.127249]
    )
    assert dense_torch.torchtools.zeros((2, 1), "float64", "cpu").dtype == torch.float64
    assert dense_torch.torchtools.randn(2, 3, dtype=torch.float32, device="cpu").shape == (2, 3)


def test_a_module_runs_as_with_python_m(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__init__.py").write_text("import pykeops")
    (tmp_path / "tool" / "__main__.py").write_text(
        "import sys; from . import pykeops; print(sys.argv[1:], pykeops.is_redux)"
    )

    def run(*arguments):
        command, environment = [sys.executable, "-m", "redux", "run", "-m", *arguments], {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | environment)

    assert run("tool", "-m", "--", "x").stdout == "['-m', '--', 'x'] True\n"
    assert "there is no module absent.tool" in run("absent.tool").stderr
