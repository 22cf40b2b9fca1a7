"""Before any data travels, the ranks compare what they are about to do. So they all raise, or none does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch.distributed as dist

from ..runtime.pytorch_internals import outside_transforms

F = TypeVar("F", bound=Callable[..., Any])

_FAILURE = "failure"
_LONGEST_TEXT = 300


class _Exchanges(threading.local):
    """How many exchanges this thread has joined. `together` reads it to learn whether the ranks have met."""

    count = 0


_exchanges = _Exchanges()


def agree(group: Any, terms: Mapping[str, object], own: Any = None) -> list[Any]:
    """Compares `terms` across the ranks, and raises on all of them if any differ. Returns every rank's `own`.

    A term's name completes the sentence "the ranks disagree on".
    """
    everyones, owns = zip(*_exchange(group, terms, own), strict=True)
    for rank, theirs in enumerate(everyones):
        if _FAILURE in theirs:
            raise RuntimeError(f"rank {rank} of the group could not start this reduction. {theirs[_FAILURE]}")
    for rank, theirs in enumerate(everyones):
        for name, first in everyones[0].items():
            if theirs.get(name) != first:
                one, other = (str(term)[:_LONGEST_TEXT] for term in (first, theirs.get(name)))
                raise ValueError(f"the ranks disagree on {name}: rank 0 has {one}, and rank {rank} has {other}")
    return list(owns)


def _exchange(group: Any, terms: Mapping[str, object], own: Any) -> list[Any]:
    reports: list[Any] = [None] * group.size()
    _exchanges.count += 1
    with outside_transforms():
        dist.all_gather_object(reports, (terms, own), group)
    return reports


@contextmanager
def together(group: Any) -> Iterator[None]:
    """If this rank fails in the context before it has met the others, it sends them the error, lest they wait."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is a process group that this rank is in, such as torch.distributed.group.WORLD, not {group!r}"
        )
    before = _exchanges.count
    try:
        yield
    except Exception as error:
        if group is not None and _exchanges.count == before:
            _exchange(group, {_FAILURE: f"{type(error).__name__}: {error}"}, None)
        raise


def collective(function: F) -> F:
    """Decorates a function so that it runs inside `together` when it is given the option `group`."""

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if options.get("group") is None:
            return function(*arguments, **options)
        with together(options["group"]):
            return function(*arguments, **options)

    return cast(F, guarded)
