"""Reductions of formula text: `Genred`, `KernelSolve` and the `generic_*` functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

from . import pickles
from .formulas.graph import CATEGORIES, Node, substitute, variable
from .formulas.text.parser import parse
from .lazytensor import LazyTensor
from .ops.calls import Call
from .ops.expression import Binding, Expression, Placeholder
from .ops.inputs import fill
from .ops.options import as_integer
from .ops.solve.system import System
from .scale.agreement import together

_ALIAS = re.compile(r"(?:(?P<name>[^\W\d]\w*)=)?(?P<kind>Vi|Vj|Pm)\((?:(?P<position>[0-9]+),)?(?P<size>[0-9]+)\)")
_KINDS = {"Vi": CATEGORIES[0], "Vj": CATEGORIES[1], "Pm": CATEGORIES[2]}


class _Parsed(NamedTuple):
    expression: Expression  # over placeholders
    weight: Node | None
    numbers: dict[str, int]  # of the aliases' variables


def _alias(text: str, position: int) -> tuple[str, Node]:
    match = _ALIAS.fullmatch(re.sub(r"\s", "", text)) if isinstance(text, str) else None
    if match is None or not int(match["size"]):
        raise ValueError(f"an alias is written as 'x = Vi(3)' or 'x = Vi(0, 3)', with Vi, Vj or Pm, not as {text!r}")
    return match["name"] or "", variable(int(match["position"] or position), int(match["size"]), _KINDS[match["kind"]])


@lru_cache(maxsize=1024)
def _parsed(formula: str, weight: str | None, aliases: tuple[str, ...]) -> _Parsed:
    """An alias that the formula does not use still takes an argument, which tells the size of its index."""
    declared = [_alias(text, position) for position, text in enumerate(aliases)]
    names = {name: node for name, node in declared if name}
    if twice := [name for name, node in declared if name and names[name] is not node]:
        raise ValueError(f"the alias {twice[0]!r} is declared twice")
    leaves = [node for _, node in declared]
    roots = [parse(text, names, leaves) for text in (formula, weight) if text is not None]
    leaves = list(dict.fromkeys(leaves))
    labels = {node: name for name, node in names.items()}
    bindings = tuple(Binding(Placeholder(n.data[0], labels.get(n, "")), n.size, n.axes) for n in leaves)
    value, *weights = substitute(roots, {node: variable(k, node.size, node.axes) for k, node in enumerate(leaves)})
    numbers = {name: leaves.index(node) for name, node in names.items()}
    return _Parsed(Expression(value, bindings), weights[0] if weights else None, numbers)


class _Routine:
    """The text is parsed at the first call."""

    _kind: type[LazyTensor] = LazyTensor

    def __init__(self, formula: str, aliases: Sequence[str], axis: int, options: dict[str, Any]) -> None:
        if as_integer(axis) not in (0, 1):
            raise ValueError(
                f"axis is 0 to reduce over i, or 1 to reduce over j, whatever the batch axes; not {axis!r}"
            )
        if isinstance(aliases, str):
            raise TypeError(f"aliases is a list of strings, as in [{aliases!r}]")
        self.formula, self.aliases, self.axis, self._options = formula, list(aliases), as_integer(axis), options

    def __getstate__(self) -> pickles.State:
        """The other attributes have the names of the constructor's arguments."""
        attributes = {name: value for name, value in vars(self).items() if name != "_options"}
        return {"version": pickles.VERSION, "options": self._options, "attributes": attributes}

    def __setstate__(self, state: pickles.State) -> None:
        is_old = pickles.version_of(state) == 1
        vars(self).update(state if is_old else state["attributes"] | {"_options": state["options"]})

    def _run(
        self, action: Call | System, expression: Expression, arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        filled = fill(expression, [*map(self._kind._array, arguments)])
        return self._kind._exported(action.run(filled, self._options | options))


class Genred(_Routine):
    """A reduction of a formula over its aliases. `opt_arg` is K, and `formula2` the weight.

    It is called with an argument for each alias. Options may be given here, or to a call.
    """

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: Any = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        cuda_type: Any = None,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = False,
        use_fast_math: bool = True,
        **options: Any,
    ) -> None:
        accumulation = {"dtype_acc": dtype_acc, "use_double_acc": use_double_acc, "sum_scheme": sum_scheme}
        super().__init__(formula, aliases, axis, accumulation | options)
        self.reduction_op, self.opt_arg, self.formula2 = reduction_op, opt_arg, formula2

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with together(options.get("group", self._options.get("group"))):
            expression, weight, _ = _parsed(self.formula, self.formula2, tuple(self.aliases))
            call = Call.named(self.reduction_op, self.axis == 0, weight, self.opt_arg)
            return self._run(call, expression, arguments, options)

    @classmethod
    def _generic(cls, reduction_op: str, formula: str, output: str, /, *aliases: str, **options: Any) -> Self:
        """The `output` alias tells the index that remains, and for argkmin its size is K."""
        _, result = _alias(output, 0)
        if result.axes == _KINDS["Pm"]:
            raise ValueError(f"the output is indexed by i or by j, so its alias is a Vi or a Vj, not {output!r}")
        return cls(formula, aliases, reduction_op, int(result.axes == _KINDS["Vi"]), opt_arg=result.size, **options)


class KernelSolve(_Routine):
    """Solves for the alias `varinvalias`, in which the formula is linear. Its argument is the right side."""

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        **options: Any,
    ) -> None:
        accumulation = {"dtype_acc": dtype_acc, "use_double_acc": use_double_acc, "sum_scheme": sum_scheme}
        super().__init__(formula, aliases, axis, accumulation | options)
        self.varinvalias = varinvalias

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        expression, _, numbers = _parsed(self.formula, None, tuple(self.aliases))
        if self.varinvalias not in numbers:
            raise ValueError(f"varinvalias {self.varinvalias!r} is none of the aliases {', '.join(numbers)}")
        number = numbers[self.varinvalias]
        return self._run(System(number, number, self.axis == 0, self._kind._exported), expression, arguments, options)


generic_sum = partial(Genred._generic, "Sum")
generic_logsumexp = partial(Genred._generic, "LogSumExp")
generic_argmin = partial(Genred._generic, "ArgMin")
generic_argkmin = partial(Genred._generic, "ArgKMin")
