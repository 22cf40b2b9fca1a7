"""The text of an operator's job. Programs that `torch.export` saved hold it, so every later release must read it.

Each stored name is written out here, and follows no name in the code. docs/internals.md describes the format.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from ..formulas.graph import flatten, unflatten
from ..formulas.reductions import Reduction
from ..runtime.problem import Options

VERSION = 2  # version 1 has no number, and lacks "halves", "has_strong_zero", "skips" and "checks_halves"


class Job(NamedTuple):
    """The static arguments of an operator: all but its tensors and sizes."""

    reduction: Reduction
    options: Options
    halves: tuple[str, ...]
    types: tuple[str, ...]
    pattern_names: tuple[Any, ...]  # the names of the arrays in each half of `ranges`, for errors; none for `labels`
    checks_halves: bool  # whether the halves of `ranges` must agree


@lru_cache(maxsize=1024)
def write(job: Job) -> str:
    reduction, options = job.reduction, job.options
    fields = {
        "version": VERSION,
        "reduction": {
            "kind": reduction.kind,
            "value": flatten(reduction.value),
            "weight": flatten(reduction.weight),
            "nan_first": reduction.nan_first,
            "is_logged": reduction.is_logged,
            "has_strong_zero": reduction.has_strong_zero,
        },
        "options": {
            "engine": options.engine,
            "precision": options.precision,
            "is_gradient": options.is_gradient,
            "skips": options.skips,
        },
        "halves": job.halves,
        "types": job.types,
        "names": job.pattern_names,
        "checks_halves": job.checks_halves,
    }
    return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=1024)
def read(text: str) -> Job:
    fields = json.loads(text)
    if (version := fields.get("version", 1)) > VERSION:
        raise ValueError(
            f"this program was saved by a later redux, in format {version}, and this one reads up to format {VERSION}: "
            "upgrade redux"
        )
    stored, options = fields["reduction"], fields["options"]
    reduction = Reduction(
        kind=stored["kind"],
        value=unflatten(stored["value"]),
        weight=unflatten(stored["weight"]),
        nan_first=stored["nan_first"],
        is_logged=stored["is_logged"],
        has_strong_zero=version > 1 and stored["has_strong_zero"],
    )
    chosen = Options(options["engine"], options["precision"], options["is_gradient"], options.get("skips", True))
    names = tuple(map(tuple, fields["names"]))
    return Job(
        reduction,
        chosen,
        tuple(fields.get("halves", ())),
        tuple(fields["types"]),
        names,
        fields.get("checks_halves", False),
    )
