"""Time a Gaussian product and a search on a simulated scan, against its number of points, beside the peers."""

import argparse
import math
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from redux import LazyTensor
from redux.ops import request

from . import data, peers, plots
from .formulas import GAUSS, neighbours
from .measure import figure, measure, print_header, print_row, scientific
from .workloads import Workload

_SIZES = [10**power for power in range(3, 8)]
_NEIGHBOURS = 10
_MOST_SECONDS = 15  # of a peer's call. One that takes every pair needs 100 times as long for the next size
_JZ_TREE_SIZES = 10**5, 10**6  # with its default settings it raises an error on 1,000 points, and on ten million


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or jz-tree, which runs on JAX, takes most of the memory
    parser = argparse.ArgumentParser(prog="python -m benchmarks.points", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--most", type=int, default=_SIZES[-1], metavar="N", help="take up to so many points")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the times too, as .svg or .png")
    arguments = parser.parse_args()
    device, sizes = torch.device(arguments.device), [size for size in _SIZES if size <= arguments.most]
    request.host_data.uses_gpu = False
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU cores"
    formulas = {"Gaussian product": GAUSS, f"{_NEIGHBOURS} nearest neighbours": neighbours(_NEIGHBOURS, "euclidean")}
    panels: dict[str, dict[str, list[float]]] = {f"{job}, {machine}": defaultdict(list) for job in formulas}
    print_header("Job", "Points", "Program", "ms", "Error")
    for size in sizes:
        torch.manual_seed(0)
        make = data.one_scan(size)
        given = make(device)
        for (job, formula), times in zip(formulas.items(), panels.values(), strict=True):
            for name, call in _programs(Workload(job, make, formula, None), device).items():
                if _is_out_of_reach(name, times[name], size):
                    times[name].append(math.nan)
                    continue
                found = measure(call, formula, given)
                times[name].append(found.seconds * 1e3)
                print_row(job, f"{size:,}", name, figure(times[name][-1]), scientific(found.errors.whole))
    if arguments.plot:
        plots.against_sizes(panels, "points", sizes, arguments.plot)


def _programs(work: Workload, device: torch.device) -> dict[str, Callable[..., Any]]:
    """redux, and those of its peers that are installed."""
    calls = {"redux": partial(work.formula.run, LazyTensor), "PyKeOps": peers.peer_of(work)}
    if work.formula.is_search:
        name, peer = ("jz-tree", "jz-tree") if device.type == "cuda" else ("SciPy's k-d tree", "scipy-kdtree")
        calls[name] = peers.peer_of(replace(work, peer=peer, peer_arguments={"k": _NEIGHBOURS}))
    return {name: call for name, call in calls.items() if call}


def _is_out_of_reach(program: str, times: list[float], size: int) -> bool:
    """Whether a peer must leave out this size, after these milliseconds for the smaller ones."""
    if program == "PyKeOps":
        return bool(times) and not 100 * times[-1] <= 1e3 * _MOST_SECONDS
    return program == "jz-tree" and size not in _JZ_TREE_SIZES


if __name__ == "__main__":
    main()
