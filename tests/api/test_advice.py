"""Errors advise only what exists: every name in their text, and some of their remedies as a user would follow them."""

import ast
import builtins
import inspect
import re
from functools import reduce
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

import redux.sklearn
from redux import ComplexLazyTensor, Genred, KernelSolve, LazyTensor, Vi, Vj
from redux.ops import options

from ..support.dense import assert_matches
from ..test_structure import MODULES

CHOICES = {"engine": options.ENGINES, "precision": options.PRECISIONS, "backend": options.BACKENDS}
PUBLIC = [redux, LazyTensor, ComplexLazyTensor]


def texts_of_errors(tree):
    """The strings in a module's `raise` statements and warnings, and in the variables that those read."""
    roots = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "warnings.warn")
    ]
    read = {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}
    named = (node for node in ast.walk(tree) if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in read)
    roots += [node for node in named if isinstance(node.value, ast.Constant | ast.JoinedStr | ast.IfExp)]
    return {node.value for root in roots for node in ast.walk(root) if isinstance(getattr(node, "value", 0), str)}


def keywords():
    """The options, and the parameters of every public function and method."""
    transformers = [kind for name, kind in vars(redux.sklearn).items() if name.endswith("Transformer")]
    owners = [*PUBLIC, Genred, KernelSolve, *transformers]
    members = [member for owner in owners for _, member in inspect.getmembers(owner, inspect.isfunction)]
    public = [member for member in members if member.__name__[0] != "_" or member.__name__ == "__init__"]
    parameters = {name for member in public for name in inspect.signature(member).parameters}
    return parameters | {*options.NanKeywords.__annotations__, *options.SolveKeywords.__annotations__}


KEYWORDS = keywords()


def exists(dotted):
    try:
        resolve_name(dotted)
    except (AttributeError, ImportError):
        return False
    return True


def unknown_names(text):
    """The calls, dotted names, keywords and choices in this text that a user could not write."""
    dotted = re.findall(r"\b(?:redux|torch)(?:\.[A-Za-z_]\w*)+", text)
    text = reduce(lambda rest, name: rest.replace(name, ""), sorted(dotted, key=len, reverse=True), text)
    owners = [*PUBLIC, builtins, np.ma.MaskedArray]
    return [
        *(name for name in dotted if not exists(name)),
        *(name for name in re.findall(r"\b([A-Za-z]\w*)\(", text) if not any(hasattr(each, name) for each in owners)),
        *(name for name in re.findall(r"\b([a-z]\w*)=(?!=)", text) if name not in KEYWORDS),
        *(value for name, value in re.findall(r"(\w+)='(\w+)'", text) if value not in CHOICES.get(name, [value])),
    ]


def test_the_check_finds_each_kind_of_mistake():
    text = "use K.densify(), redux.nearest, torch.nn.Lazy, tile=4 or engine='cpu'; not K.sum(1, engine='torch')"
    assert unknown_names(text) == ["redux.nearest", "torch.nn.Lazy", "densify", "tile", "cpu"]


def test_every_name_in_an_error_exists():
    trees = {module: ast.parse(path.read_text(encoding="utf-8")) for module, (_, path) in MODULES.items()}
    texts = [(module, text) for module, tree in trees.items() for text in texts_of_errors(tree)]
    assert len(texts) > 300
    assert [(module, text, names) for module, text in texts if (names := unknown_names(text))] == []


def message_of(call):
    with pytest.raises((TypeError, ValueError)) as raised:
        call()
    return str(raised.value)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
def test_the_advised_axis_is_j_under_any_batch_axes(batch):
    x, y = (torch.rand(*batch, *sides, 1, dtype=torch.complex128) for sides in ((4, 1), (1, 5)))
    z = LazyTensor(x) + LazyTensor(y)
    (j,) = re.findall(r"z\.log\(\)\.sum\((\d)\)\.exp\(\)", message_of(lambda: z.prod(len(batch) + 1)))
    torch.testing.assert_close(z.log().sum(int(j)).exp(), (x + y).prod(-2))
    (j,) = re.findall(r"K\.sum\((\d)\)", message_of(lambda: bool(z.real)))
    assert_matches(z.real.sum(int(j)), (x + y).real.sum(-2), 1e-12)


def test_a_function_of_pytorchs_advises_a_method_only_if_there_is_one():
    kernel = Vi(torch.ones(4, 1)) * Vj(torch.ones(5, 1))
    assert message_of(lambda: torch.logsumexp(kernel, 1)).endswith("LazyTensor.logsumexp")
    assert "method" not in message_of(lambda: torch.lgamma(kernel))
    assert "method" not in message_of(lambda: torch.logsumexp(kernel * 1j, 1))
