"""Imports run one way, and generated kernels change only on purpose."""

import ast
import os
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from redux import Vi, Vj

ROOT = Path(__file__).parents[1]
# Each may import those before it. "redux" stands for the modules at its top, and their parts in "lazy".
LAYERS = ["formulas", "codegen", "runtime", "scale", "ops", "explanations", "redux", "numpy", "compat", "cli"]
FORBIDDEN = {"formulas": {"torch", "cupy", "numpy"}, "codegen": {"torch", "cupy", "numpy", "sympy"}}


def modules():
    for folder, package in {"redux": "redux", "formulas": "redux.formulas", "codegen": "redux.codegen"}.items():
        for place, _, names in os.walk(ROOT / folder):  # it follows no links
            for path in (Path(place, name) for name in names if name.endswith(".py")):
                parts = package, *path.relative_to(ROOT / folder).with_suffix("").parts
                yield ".".join(parts).removesuffix(".__init__"), (".".join(parts[:-1]), path)


MODULES = dict(modules())


def imported(module):
    """Also within functions, and for type checks."""
    package, path = MODULES[module]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{a.name}" if f"{source}.{a.name}" in MODULES else source for a in node.names)


IMPORTS = {module: set(imported(module)) for module in MODULES}


def layer(module):
    _, name, *_ = *module.split("."), ""
    return name if name in LAYERS else "redux"


def test_no_import_is_circular():
    order = list(TopologicalSorter({module: IMPORTS[module] & MODULES.keys() for module in MODULES}).static_order())
    assert order.index("redux.formulas.graph") < order.index("redux.lazytensor") < order.index("redux")


def test_no_layer_imports_a_later_one():
    upward = {
        (module, other)
        for module in MODULES.keys() - {"redux", "redux.__main__"}  # the entry points
        for other in IMPORTS[module] & MODULES.keys()
        if LAYERS.index(layer(other)) > LAYERS.index(layer(module))
    }
    assert {layer(module) for module in MODULES} == set(LAYERS)
    assert not upward


def test_outside_packages_stay_in_their_layers():
    packages = {module: {name.split(".")[0] for name in names} for module, names in IMPORTS.items()}
    assert not [module for module, used in packages.items() if used & FORBIDDEN.get(layer(module), set())]
    assert {module for module, used in packages.items() if "cupy" in used} == {
        "redux.runtime.cuda.compiler",
        "redux.runtime.cuda.driver",
    }
    assert not [module for module, used in packages.items() if used & {"pykeops", "keopscore", "tests", "benchmarks"}]


@pytest.mark.parametrize(("engine", "features"), [("direct", 3), ("mma", 32)])
def test_the_snapshots(engine, features):
    """After a change that is meant, delete the file, and read the one that this writes before committing it."""
    product = (-Vi(0, features).sqdist(Vj(1, features))).exp() * Vj(2, 1)
    source = product.explain(sizes=(9, 9), gpu="sm_80", engine=engine).cuda()
    path = ROOT / "tests" / "snapshots" / f"gauss-{engine}.cu"
    if not path.exists():
        path.write_text(source, encoding="utf-8")
        pytest.fail(f"{path} is new")
    assert source == path.read_text(encoding="utf-8")
