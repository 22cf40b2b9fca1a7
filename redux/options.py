"""The options of a reduction: `engine=`, `precision=`, and the context manager that sets a default precision."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import TypedDict

from .formulas.precisions import PRECISIONS
from .runtime.choice import ENGINES, Options

_default_precision: ContextVar[str] = ContextVar("redux.precision", default="accurate")


class Keywords(TypedDict, total=False):
    engine: str | None
    precision: str | None


def precision(name: str) -> AbstractContextManager[None]:
    """Within this context, and in this thread, reductions without a `precision=` of their own use `name`."""
    return _default_to(check_choice("precision", name, PRECISIONS))


@contextmanager
def _default_to(name: str) -> Iterator[None]:
    token = _default_precision.set(name)
    try:
        yield
    finally:
        _default_precision.reset(token)


def resolve(keywords: Keywords) -> Options:
    for key in keywords:
        if key not in Keywords.__optional_keys__:
            raise TypeError(f"a reduction has no option {key!r}: its options are 'engine' and 'precision'")
    engine, name = keywords.get("engine"), keywords.get("precision")
    return Options(
        "auto" if engine is None else check_choice("engine", engine, ENGINES),
        _default_precision.get() if name is None else check_choice("precision", name, PRECISIONS),
    )


def check_choice(option: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"unknown {option} {value!r}: use one of {', '.join(map(repr, allowed))}")
    return value


def check_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} is a number of neighbours, an integer from 0, not {value!r}")
    return int(value)
