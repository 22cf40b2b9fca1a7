"""Time a Gaussian product against the number of features, in redux, PyKeOps and dense PyTorch."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from redux import LazyTensor

from . import peers, plots, store
from .data import POINTS, clouds
from .formulas import GAUSS
from .measure import figure, measure, print_header, print_row

_FEATURES = [2**power for power in range(11)]
_DENSE_ROWS = 8192


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the times too, as .svg or .png")
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    calls: dict[str, Callable[..., Tensor]] = {"redux": partial(GAUSS.run, LazyTensor)}
    if not arguments.no_peers:
        if keops := peers.keops(GAUSS):
            calls["PyKeOps"] = keops
        calls["dense PyTorch"] = _dense
    times: dict[str, list[float]] = {name: [] for name in calls}
    print_header("Features", *(f"{name}, ms" for name in calls), *(f"{name}, worst row" for name in calls))
    for features in _FEATURES:
        torch.manual_seed(0)
        data = clouds(features, arguments.points, arguments.points, 1)(device)
        found = [measure(call, GAUSS, data) for call in calls.values()]
        for name, each in zip(calls, found, strict=True):
            times[name].append(each.seconds * 1e3)
            program = "keops" if name == "PyKeOps" else name
            figures = each.figures() | {"points": arguments.points}
            row = store.measured(str(features), program, device, figures, peers.packages_of(program))
            store.save(arguments.save, "features", [row])
        errors = (f"{each.errors.worst_row:.0e}" for each in found)
        print_row(features, *(figure(series[-1]) for series in times.values()), *errors)
    if arguments.plot:
        machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        title = f"Gaussian product, {arguments.points:,} × {arguments.points:,} points, {machine}"
        plots.against_sizes({title: times}, "features", _FEATURES, arguments.plot)


def _dense(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    """The Gaussian product from the expanded square in float32, in blocks of rows that fit in memory."""
    norms = y.square().sum(1)
    blocks = (torch.addmm(-norms, rows, y.T, alpha=2).sub_(rows.square().sum(1, True)) for rows in x.split(_DENSE_ROWS))
    return torch.cat([block.exp_() @ b for block in blocks])


if __name__ == "__main__":
    main()
