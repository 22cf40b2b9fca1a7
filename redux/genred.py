"""Reductions of formula text: `Genred`, `KernelSolve` and the `generic_*` functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, Self, Unpack, cast

from . import pickles
from .formulas.graph import CATEGORIES, Node, substitute, variable
from .formulas.text.parser import parse
from .lazy.recording import reduces
from .lazy.signatures import Array
from .lazy.steps import Recordable
from .lazytensor import LazyTensor
from .ops.calls import Call
from .ops.expression import Binding, Expression, Placeholder
from .ops.inputs import fill
from .ops.options import Accumulator, Keywords, RunKeywords, SolveKeywords, SumScheme, SystemKeywords, as_integer
from .ops.solve.system import System
from .scale.agreement import collective

_ALIAS = re.compile(r"(?:(?P<name>[^\W\d]\w*)=)?(?P<kind>Vi|Vj|Pm)\((?:(?P<position>[0-9]+),)?(?P<size>[0-9]+)\)")
_KINDS = {"Vi": CATEGORIES[0], "Vj": CATEGORIES[1], "Pm": CATEGORIES[2]}


class _Parsed(NamedTuple):
    expression: Expression  # with a placeholder for each alias
    weight: Node | None
    numbers: dict[str, int]  # of each alias's variable in the expression


def _alias(text: str, position: int) -> tuple[str, Node]:
    """The name and the variable that an alias declares. `position` is its argument's, unless it names one itself."""
    match = _ALIAS.fullmatch(re.sub(r"\s", "", text)) if isinstance(text, str) else None
    if match is None or not int(match["size"]):
        raise ValueError(f"an alias is written as 'x = Vi(3)' or 'x = Vi(0, 3)', with Vi, Vj or Pm, not as {text!r}")
    return match["name"] or "", variable(int(match["position"] or position), int(match["size"]), _KINDS[match["kind"]])


@lru_cache(maxsize=1024)
def _parsed(formula: str, weight: str | None, aliases: tuple[str, ...]) -> _Parsed:
    """Parse a formula and its weight. An unused alias still takes an argument, which tells the size of its index."""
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


class _Routine(Recordable, Generic[Array]):
    """Formula text, with its aliases and options. The text is parsed at the first call."""

    _kind: ClassVar[type[LazyTensor[Any]]] = LazyTensor

    def __init__(self, formula: str, aliases: Sequence[str], axis: int, options: dict[str, Any]) -> None:
        if as_integer(axis) not in (0, 1):
            raise ValueError(
                f"axis is 0 to reduce over i, or 1 to reduce over j, whatever the batch axes; not {axis!r}"
            )
        if isinstance(aliases, str):
            raise TypeError(f"aliases is a list of strings, as in [{aliases!r}]")
        self.formula = formula
        self.aliases = list(aliases)
        self.axis = as_integer(axis)
        self._options = options

    def __getstate__(self) -> pickles.State:
        """The other attributes have the names of the constructor's arguments."""
        attributes = {name: value for name, value in vars(self).items() if name != "_options"}
        return {"version": pickles.VERSION, "options": self._options, "attributes": attributes}

    def __setstate__(self, state: pickles.State) -> None:
        is_old = pickles.version_of(state) == 1
        vars(self).update(state if is_old else state["attributes"] | {"_options": state["options"]})

    @classmethod
    def _run(cls, action: Call | System, expression: Expression, arguments: Sequence[Any], options: Any) -> Array:
        filled = fill(expression, [*map(cls._kind._array, arguments)])
        return cast(Array, cls._kind._exported(action.run(filled, options)))


class Genred(_Routine[Array]):
    """A reduction of formula text (docs/formulas.md), which is called with an argument for each alias.

    An alias declares a variable and its number of features, as "x = Vi(3)", "y = Vj(3)" or "p = Pm(1)". `axis` is 0 to
    reduce over i, or 1 over j. `reduction_op` is a name such as "Sum", "LogSumExp" or "ArgKMin", with `opt_arg` as K
    and `formula2` as the weight. Options may be given here, or to a call.

    >>> product = Genred("Exp(-SqDist(x, y)) * b", ["x = Vi(3)", "y = Vj(3)", "b = Vj(2)"], "Sum", axis=1)
    >>> product(torch.randn(100, 3), torch.randn(200, 3), torch.randn(200, 2)).shape
    torch.Size([100, 2])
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
        dtype_acc: Accumulator = "auto",
        use_double_acc: bool = False,
        sum_scheme: SumScheme = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = False,
        use_fast_math: bool = True,
        **options: Unpack[RunKeywords],
    ) -> None:
        accumulation = {"dtype_acc": dtype_acc, "use_double_acc": use_double_acc, "sum_scheme": sum_scheme}
        super().__init__(formula, aliases, axis, {**accumulation, **options})
        self.reduction_op = reduction_op
        self.opt_arg = opt_arg
        self.formula2 = formula2

    def __call__(self, *arguments: Array, **options: Unpack[Keywords]) -> Array:
        """Reduce, with an argument for each alias: (*B, M, D) for Vi, (*B, N, D) for Vj, and (*B, D) for Pm.

        Over j, a formula of E features gives (*B, M, E), as the LazyTensor method of the same name does. A reduction
        that has both values and indices gives a tuple.
        """
        text = self.formula, self.formula2, tuple(self.aliases)
        return self._reduce(text, self.reduction_op, self.axis, self.opt_arg, arguments, **{**self._options, **options})

    @classmethod
    @reduces
    @collective
    def _reduce(cls, text: Any, name: str, axis: int | None, k: int | None, arguments: Any, /, **options: Any) -> Array:
        expression, weight, _ = _parsed(*text)
        return cls._run(Call.named(name, axis == 0, weight, k), expression, arguments, options)

    @classmethod
    def _generic(cls, reduction_op: str, formula: str, output: str, /, *aliases: str, **options: Any) -> Self:
        """A `generic_*` routine. The alias `output` tells the index that remains, and for argkmin its size is K."""
        _, result = _alias(output, 0)
        if result.axes == _KINDS["Pm"]:
            raise ValueError(f"the output is indexed by i or by j, so its alias is a Vi or a Vj, not {output!r}")
        return cls(formula, aliases, reduction_op, int(result.axes == _KINDS["Vi"]), opt_arg=result.size, **options)


class KernelSolve(_Routine[Array]):
    """A linear system in formula text: the a with Σ formula(a) + alpha · a = b, by conjugate gradients.

    The formula is linear in the alias `varinvalias`, the unknown, in whose place a call passes b. The other arguments
    are as for `Genred`, and the options as for `LazyTensor.solve`.

    >>> solve = KernelSolve("Exp(-SqDist(x, y)) * a", ["x = Vi(2)", "y = Vj(2)", "a = Vj(1)"], "a", axis=1)
    >>> x, b = torch.rand(50, 2), torch.randn(50, 1)
    >>> solve(x, x, b, alpha=1.0).shape
    torch.Size([50, 1])
    """

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype_acc: Accumulator = "auto",
        use_double_acc: bool = False,
        sum_scheme: SumScheme = "auto",
        **options: Unpack[SystemKeywords],
    ) -> None:
        accumulation = {"dtype_acc": dtype_acc, "use_double_acc": use_double_acc, "sum_scheme": sum_scheme}
        super().__init__(formula, aliases, axis, {**accumulation, **options})
        self.varinvalias = varinvalias

    def __call__(self, *arguments: Array, **options: Unpack[SolveKeywords]) -> Array:
        """Solve, with an argument for each alias. The unknown's is the right side, (*B, M, E), as is the solution."""
        aliases = tuple(self.aliases)
        return self._solve(
            self.formula, aliases, self.varinvalias, self.axis, arguments, **{**self._options, **options}
        )

    @classmethod
    @reduces
    def _solve(
        cls, formula: str, aliases: Any, unknown: str, axis: int | None, arguments: Any, /, **options: Any
    ) -> Array:
        expression, _, numbers = _parsed(formula, None, aliases)
        if unknown not in numbers:
            raise ValueError(f"varinvalias {unknown!r} is none of the aliases {', '.join(numbers)}")
        system = System(numbers[unknown], numbers[unknown], axis == 0, cls._kind._exported)
        return cls._run(system, expression, arguments, options)


def generic_sum(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """A `Genred` that sums. The alias `output` names the index that remains: "a = Vi(E)" gives (*B, M, E).

    >>> product = generic_sum("x * y", "a = Vi(1)", "x = Vi(1)", "y = Vj(1)")
    >>> product(torch.tensor([[2.0]]), torch.ones(3, 1))
    tensor([[6.]])
    """
    return Genred._generic("Sum", formula, output, *aliases, **options)


def generic_logsumexp(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """A `Genred` for log Σ exp. The alias `output` names the index that remains: "a = Vi(1)" gives (*B, M, 1)."""
    return Genred._generic("LogSumExp", formula, output, *aliases, **options)


def generic_argmin(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """A `Genred` for the index of the minimum. With the alias `output` as "a = Vi(1)", it gives int64 (*B, M, 1)."""
    return Genred._generic("ArgMin", formula, output, *aliases, **options)


def generic_argkmin(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """A `Genred` for the indices of the K smallest values. With `output` as "a = Vi(K)", it gives int64 (*B, M, K)."""
    return Genred._generic("ArgKMin", formula, output, *aliases, **options)
