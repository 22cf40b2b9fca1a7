"""The headers that generated source includes: those of kernels/, and those that Python writes."""

from functools import cache
from importlib.resources import files

from . import arguments, layouts


@cache
def headers() -> dict[str, str]:
    entries = sorted(files(f"{__package__}.kernels").iterdir(), key=lambda entry: entry.name)
    written = {entry.name: entry.read_text(encoding="utf-8") for entry in entries if entry.name.endswith(".cuh")}
    return written | {"arguments.cuh": arguments.header(), "layouts.cuh": layouts.header()}
