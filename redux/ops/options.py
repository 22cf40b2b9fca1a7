"""The options of a reduction, their checks, and the context manager that sets a default precision."""

import operator
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypedDict, get_args

from ..formulas.analysis.precisions import PRECISIONS
from ..runtime.dispatch import ENGINES
from ..runtime.problem import Options

EngineName = Literal["auto", "wgmma", "mma", "wmma", "fma", "direct", "simd", "torch"]
PrecisionName = Literal["accurate", "fast", "tf32", "3xtf32", "bf16"]
BackendName = Literal[
    "auto", "CPU", "GPU", "GPU_1D", "GPU_1D_host", "GPU_1D_device", "GPU_2D", "GPU_2D_host", "GPU_2D_device"
]
Accumulator = Literal["auto", "float16", "float32", "float64"]
SumScheme = Literal["auto", "direct_sum", "block_sum", "kahan_scheme"]

BACKENDS, _ACCUMULATORS, _SUM_SCHEMES = map(get_args, (BackendName, Accumulator, SumScheme))


class _Defaults(threading.local):
    """Each thread's default options. `torch.compile` guards on them, and compiles again when they change."""

    def __init__(self) -> None:
        self.precision = "accurate"


defaults = _Defaults()


# The keyword options, which docs/api.md and docs/solve.md describe. They are split since a function that has one of
# them as a parameter of its own cannot unpack a TypedDict that holds it.


class PairKeywords(TypedDict, total=False):
    engine: EngineName | None
    precision: PrecisionName | None
    skip: bool
    backend: BackendName | None
    device_id: int | None
    ranges: Any
    labels: Any


class RunKeywords(PairKeywords, total=False):
    group: Any
    memory: float | None
    progress: bool
    out: Any


class Keywords(RunKeywords, total=False):
    call: bool
    dtype_acc: Accumulator
    use_double_acc: bool
    sum_scheme: SumScheme
    # PyKeOps's hints for its own code generator. They change nothing.
    enable_chunks: bool
    use_fast_math: bool
    rec_multVar_highdim: Any
    dtype: Any
    cuda_type: Any


class NanKeywords(Keywords, total=False):
    nan: Literal["propagate", "omit"]


class SystemKeywords(RunKeywords, total=False):
    alpha: Any
    eps: float
    max_iter: int | None
    x0: Any
    return_info: bool
    preconditioner: Literal["pivoted_cholesky"] | Callable[[Any], Any] | None
    rank: int


class SolveKeywords(SystemKeywords, total=False):
    dtype_acc: Accumulator
    use_double_acc: bool
    sum_scheme: SumScheme


def precision(name: PrecisionName) -> AbstractContextManager[None]:
    """Within this context, and in this thread, reductions without a `precision=` of their own use `name`.

    A precision says how tensor cores take a formula's dot products. "accurate", the default, keeps float32's accuracy.

    >>> x = torch.ones(4, 32)
    >>> with redux.precision("fast"):
    ...     (Vi(x) | Vj(x)).sum(dim=1).flatten()
    tensor([128., 128., 128., 128.])
    """
    return _default_to(check_choice("precision", name, PRECISIONS))


@contextmanager
def _default_to(name: str) -> Iterator[None]:
    before, defaults.precision = defaults.precision, name
    try:
        yield
    finally:
        defaults.precision = before


def resolve(keywords: Keywords) -> Options:
    """Check the options' names, and return those for the back end with their defaults filled in."""
    for key in keywords:
        if key not in Keywords.__optional_keys__:
            raise TypeError(
                f"this reduction has no option {key!r}: the general ones are {', '.join(Keywords.__annotations__)}"
            )
    engine, name, skips = keywords.get("engine"), keywords.get("precision"), keywords.get("skip", True)
    if skips not in (True, False):
        raise ValueError(f"skip is True or False, not {skips!r}")
    return Options(
        "auto" if engine is None else check_choice("engine", engine, ENGINES),
        defaults.precision if name is None else check_choice("precision", name, PRECISIONS),
        skips=bool(skips),
    )


def wants_float64(keywords: Keywords, is_sum: bool) -> bool:
    """Whether PyKeOps's options ask for a float64 accumulator or Kahan's scheme. Either gets a sum in float64."""
    accumulator = check_choice("dtype_acc", keywords.get("dtype_acc", "auto"), _ACCUMULATORS)
    scheme = check_choice("sum_scheme", keywords.get("sum_scheme", "auto"), _SUM_SCHEMES)
    if keywords.get("use_double_acc"):
        if accumulator != "auto":
            raise ValueError(
                f"use_double_acc means dtype_acc='float64': give it or dtype_acc={accumulator!r}, not both"
            )
        accumulator = "float64"
    if not is_sum and scheme in ("block_sum", "kahan_scheme"):
        raise ValueError(f"sum_scheme={scheme!r} is for sums, logsumexp and softmax weights")
    return is_sum and (accumulator == "float64" or scheme == "kahan_scheme")


def refuse(keywords: Mapping[str, Any], options: Iterable[str], caller: str) -> None:
    """Raises if any of these options was given. `caller` names what cannot take them."""
    for option in options:
        if keywords.get(option) is not None:
            raise TypeError(f"{caller} has no option {option!r}")


def check_choice(option: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"unknown {option} {value!r}: use one of {', '.join(map(repr, allowed))}")
    return value


def as_integer(value: Any) -> int | None:
    """The value of anything with `__index__`, such as a NumPy integer or a tensor of one; or else None."""
    try:
        return operator.index(value)
    except TypeError:
        return None


def check_integer(name: str, value: object, least: int = 0, meaning: str = "") -> int:
    number = as_integer(value)
    if number is None or number < least:
        raise ValueError(f"{name} is {meaning}an integer from {least}, not {value!r}")
    return number


def check_count(name: str, value: object) -> int:
    return check_integer(name, value, meaning="a number of neighbours, ")
