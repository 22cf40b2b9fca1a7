"""Time formulas of many kinds beside PyKeOps, alone and with all their gradients, to find any where redux is slower."""

import argparse
import os
import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
from torch import Tensor

from redux import LazyTensor
from redux.ops import request

from . import peers, store, tables
from .gallery_formulas import GALLERY, Entry
from .measure import print_header, print_row, timed, warm_seconds

_POINTS = {"cuda": [2000, 50_000], "cpu": [2000]}


def main() -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC's own cache would shorten the first calls
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which formulas, such as '*-network' (default: all)")
    parser.add_argument("--device", choices=list(_POINTS), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--points", type=int, nargs="+", help="on each side (default: 2000, and on a GPU also 50000)")
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    names = [name for name in GALLERY if any(fnmatch(name, pattern) for pattern in arguments.patterns)]
    if not names:
        parser.error(f"the formulas are {', '.join(GALLERY)}")

    device, keops = torch.device(arguments.device), None if arguments.no_peers else peers.keops_class()
    request.host_data.uses_gpu = False
    print_header(*tables.GALLERY_TITLES)
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["REDUX_CACHE_DIR"] = cold_cache
        for points in arguments.points or _POINTS[device.type]:
            for name in names:
                torch.manual_seed(0)
                entry, work = GALLERY[name], f"{name} {points}"
                data = entry.data(points // entry.thinning, device)
                ours = store.measured(work, "redux", device, _figures(entry, LazyTensor, data))
                peer = keops and store.measured(work, "keops", device, _figures(entry, keops, data), ["pykeops"])
                print_row(*tables.gallery_cells(ours, peer).values())
                store.save(
                    arguments.save, f"gallery-{'gpu' if device.type == 'cuda' else 'cpu'}", filter(None, [ours, peer])
                )


def _figures(entry: Entry, lazy: Any, data: list[Tensor]) -> dict[str, float]:
    """A call that a program refuses has no figures."""
    calls: dict[str, Callable[..., object]] = {"": entry.run}
    if entry.has_gradients:
        calls["gradients_"] = entry.gradients
    figures = {"points": len(data[0]), "first_s": 0.0}
    for prefix, function in calls.items():
        call = partial(function, lazy, *data)
        try:
            figures["first_s"] += timed(call, data[0].device)
        except (ValueError, NotImplementedError):
            break
        figures[f"{prefix}ms"] = warm_seconds(call, data[0].device) * 1e3
    return figures


if __name__ == "__main__":
    main()
