"""The options of a reduction, their checks, and the context manager that sets a default precision."""

import operator
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypedDict

from ..formulas.analysis.precisions import PRECISIONS
from ..runtime.cuda.choice import ENGINES
from ..runtime.problem import Options

BACKENDS = (
    "auto",
    "CPU",
    "GPU",
    *(f"GPU_{grid}{place}" for grid in ("1D", "2D") for place in ("", "_host", "_device")),
)
_ACCUMULATORS = ("auto", "float16", "float32", "float64")
_SUM_SCHEMES = ("auto", "direct_sum", "block_sum", "kahan_scheme")


class _Defaults(threading.local):
    """`torch.compile` reads these, and compiles again when they change."""

    def __init__(self) -> None:
        self.precision = "accurate"


defaults = _Defaults()


class Keywords(TypedDict, total=False):
    engine: str | None
    precision: str | None
    backend: str | None
    device_id: int | None
    ranges: Any
    group: Any
    memory: float | None
    progress: bool
    out: Any
    call: bool
    dtype_acc: str
    use_double_acc: bool
    sum_scheme: str
    # PyKeOps's hints for its own code generator. They change nothing.
    enable_chunks: bool
    use_fast_math: bool
    rec_multVar_highdim: Any
    dtype: Any
    cuda_type: Any


def precision(name: str) -> AbstractContextManager[None]:
    """Within this context, and in this thread, reductions without a `precision=` of their own use `name`."""
    return _default_to(check_choice("precision", name, PRECISIONS))


@contextmanager
def _default_to(name: str) -> Iterator[None]:
    before, defaults.precision = defaults.precision, name
    try:
        yield
    finally:
        defaults.precision = before


def resolve(keywords: Keywords) -> Options:
    for key in keywords:
        if key not in Keywords.__optional_keys__:
            raise TypeError(f"a reduction has no option {key!r}: its options are {', '.join(Keywords.__annotations__)}")
    engine, name = keywords.get("engine"), keywords.get("precision")
    return Options(
        "auto" if engine is None else check_choice("engine", engine, ENGINES),
        defaults.precision if name is None else check_choice("precision", name, PRECISIONS),
    )


def wants_float64(keywords: Keywords, is_sum: bool) -> bool:
    """Sums always go by blocks, in float32 at least. A wider or a compensated one is computed in float64."""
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


def check_choice(option: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"unknown {option} {value!r}: use one of {', '.join(map(repr, allowed))}")
    return value


def as_integer(value: Any) -> int | None:
    """Anything with `__index__` counts, such as a NumPy integer or a tensor of one."""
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
