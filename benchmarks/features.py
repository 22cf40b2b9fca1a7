"""Time a Gaussian product against the number of features, in redux, PyKeOps and dense PyTorch."""

import argparse
from functools import partial
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor

from redux import LazyTensor

from . import peers
from .data import POINTS, clouds
from .formulas import GAUSS
from .measure import figure, measure, print_header, print_row

_FEATURES = [2**power for power in range(11)]
_DENSE_ROWS = 8192


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the times too, as .svg or .png")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    offered = {"redux": partial(GAUSS.run, LazyTensor), "PyKeOps": peers.keops(GAUSS), "dense PyTorch": _dense}
    calls = {name: call for name, call in offered.items() if call}
    times: dict[str, list[float]] = {name: [] for name in calls}
    print_header("Features", *(f"{name}, ms" for name in calls), *(f"{name}, worst row" for name in calls))
    for features in _FEATURES:
        torch.manual_seed(0)
        data = clouds(features, arguments.points, arguments.points, 1)(device)
        found = [measure(call, GAUSS, data) for call in calls.values()]
        for series, each in zip(times.values(), found, strict=True):
            series.append(each.seconds * 1e3)
        errors = (f"{each.errors.worst_row:.0e}" for each in found)
        print_row(features, *(figure(series[-1]) for series in times.values()), *errors)
    if arguments.plot:
        machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        plot(times, f"Gaussian product, {arguments.points:,} × {arguments.points:,} points, {machine}", arguments.plot)


def _dense(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    """The expanded square in float32, for as many rows at a time as fit."""
    norms = y.square().sum(1)
    blocks = (torch.addmm(-norms, rows, y.T, alpha=2).sub_(rows.square().sum(1, True)) for rows in x.split(_DENSE_ROWS))
    return torch.cat([block.exp_() @ b for block in blocks])


def plot(times: dict[str, list[float]], title: str, path: Path) -> None:
    drawing = Figure(figsize=(7, 4), layout="constrained")
    axes = drawing.subplots()
    for name, series in times.items():
        axes.loglog(_FEATURES, series, marker="o", label=name)
    axes.set_xticks(_FEATURES, map(str, _FEATURES))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="features", ylabel="milliseconds", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        drawing.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
