"""Every public name has a docstring, `help` shows real signatures, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import pkgutil
import pydoc

import numpy as np
import pytest
import torch

import redux
import redux.lazy
import redux.numpy
import redux.sklearn
from redux import LazyTensor, Vi, Vj
from redux.lazy.recording import Setting
from redux.lazytensor import Deferred

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (redux, redux.cluster, redux.numpy, redux.numpy.cluster, redux.sklearn)
    for name in module.__all__
} | {"Deferred": Deferred}
MODULES = [
    *(f"redux.{name}" for name in ("lazytensor", "complexes", "genred", "neighbours", "cluster", "numpy", "sklearn")),
    *(each.name for each in pkgutil.iter_modules(redux.lazy.__path__, "redux.lazy.")),
    "redux.ops.options",
]
EXAMPLES = {
    test.name: test
    for module in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(module))
    if test.examples
}


def members(kind):
    """The public methods and properties that redux defines, with calls and products."""
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("redux") else ():
            is_public = not name.startswith("_") or name in ("__call__", "__matmul__", "__getitem__")
            is_generated = name.startswith("set_") and name.endswith("_request")  # by scikit-learn
            if is_public and hasattr(member, "__get__") and not is_generated:
                yield name, member


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_a_docstring_of_its_own(name):
    public = PUBLIC[name]
    assert public.__doc__
    assert inspect.isfunction(public) or inspect.isclass(public) or inspect.ismodule(public)
    for attribute, member in members(public) if inspect.isclass(public) else ():
        assert isinstance(member, property | Setting) or inspect.isfunction(getattr(public, attribute)), attribute
        assert member.__doc__, attribute


def test_the_members_are_found():
    assert len(dict(members(LazyTensor))) > 120
    assert {"argKmin", "exp", "shape", "ranges", "cat", "solve"} <= dict(members(LazyTensor)).keys()


def test_help_is_useful():
    text = pydoc.plain(pydoc.render_doc(Vi(0, 3).sqdist(Vj(1, 3)).argKmin))
    for part in ("argKmin(K", "axis", "nearest neighbours", "(*B, M, K)", ">>>"):
        assert part in text


def test_the_main_names_have_examples():
    main = "LazyTensor ComplexLazyTensor Genred KernelSolve Vi Vj Pm knn precision sum logsumexp argKmin solve"
    assert set(main.split()) <= {name.rpartition(".")[2] for name in EXAMPLES}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name):
    """With the imports that the package's docstring tells the reader to assume, and no others."""
    example, report = EXAMPLES[name], []
    example.globs = {"torch": torch, "np": np, "redux": redux} | {each: getattr(redux, each) for each in redux.__all__}
    assert not doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed, "".join(report)
