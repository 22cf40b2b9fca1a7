"""Time host data that streams through the GPU under a memory budget, beside its transfer alone. Needs a GPU."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redux import Vi, Vj
from redux.cli.samples import exact_distances
from redux.ops.inputs import from_numpy
from redux.scale.transfer import copier

from . import store, tables
from .data import noise
from .measure import figure, print_header, print_row, timed, warm_seconds, worst_row

_FEATURES = 128
_NEIGHBOURS = 10
_PIECE = 2**19  # the points that are made, copied or checked at a time
_CHECKED_ROWS = 32


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=50_000_000)
    parser.add_argument("--memory", type=float, default=4e9, help="the budget, in bytes")
    parser.add_argument("--folder", type=Path, help="for the memory map (default: the temporary one)")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("data is streamed through an NVIDIA GPU, and there is none")
    gpu = torch.device("cuda", torch.cuda.current_device())
    torch.manual_seed(0)
    queries = noise(arguments.queries, _FEATURES, gpu).cpu()
    points = torch.empty(arguments.points, _FEATURES)
    for piece in points.split(_PIECE):
        piece.copy_(noise(len(piece), _FEATURES, gpu))
    rows = slice(None, None, max(len(queries) // _CHECKED_ROWS, 1))
    nearest, sums = _exact(queries[rows].to(gpu), points)

    def search(points: Tensor, **options: Any) -> Any:
        return Vi(queries).sqdist(Vj(points)).argKmin(_NEIGHBOURS, 1, **options)

    def product(points: Tensor, **options: Any) -> Any:
        return (-Vi(queries).sqdist(Vj(points))).exp().sum(1, **options)

    def report(name: str, call: Callable[..., Tensor], held: Tensor) -> None:
        streamed = partial(call, held, memory=arguments.memory, backend="GPU")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        found = streamed()[rows]
        if call is search:
            is_false = (found != nearest).double()
            figures = {"error": float(is_false.mean()), "worst_row": float(is_false.mean(1).max())}
        else:
            figures = {"error": float((found - sums).norm() / sums.norm()), "worst_row": worst_row(found, sums)}
        figures["s"] = warm_seconds(streamed, gpu)
        figures["allocated_gb"] = torch.cuda.max_memory_allocated() / 1e9
        figures["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
        figures["transfer_s"] = warm_seconds(partial(_transfer, held, gpu), gpu)
        figures["points"] = arguments.points
        row = store.measured(name, "redux", gpu, figures)
        print_row(*tables.streaming_cells(row).values())
        store.save(arguments.save, "streaming", [row])

    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads, {points.nbytes / 1e9:.1f} GB\n")
    print_header("Work", "s", "Transfer alone, s", "Ratio", "Error", "Worst row", "Allocated GB", "Reserved GB")
    report(f"{_NEIGHBOURS} neighbours, host tensor", search, points)
    report("Gaussian sum, host tensor", product, points)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        np.save(Path(folder, "points.npy"), points.numpy())
        mapped = from_numpy(np.load(Path(folder, "points.npy"), mmap_mode="r"))
        report(f"{_NEIGHBOURS} neighbours, memory map", search, mapped)
        del mapped  # a file that is still mapped would keep its space, or could not be removed
    plain = timed(lambda: [piece.to(gpu).shape for piece in points.split(_PIECE)], gpu)
    pinned = points[:_PIECE].pin_memory()
    link = warm_seconds(lambda: pinned.to(gpu, non_blocking=True), gpu) * len(points) / len(pinned)
    print(f"\nPlain copies of the pieces take {figure(plain)} s; at the rate of pinned memory, {figure(link)} s.")


def _transfer(points: Tensor, gpu: torch.device) -> None:
    """Copy the points to the GPU in the way that a streamed reduction does, and compute nothing."""
    with copier(points.device, gpu) as start:
        for piece in points.split(_PIECE):
            start([piece])()


def _exact(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the queries' neighbours and their Gaussian sums, computed densely in float64."""
    sums = torch.zeros(len(queries), 1, dtype=torch.float64)
    values, columns = [], []
    for first in range(0, len(points), _PIECE):
        square = exact_distances(queries, points[first : first + _PIECE].to(queries.device)).square()
        best = square.topk(min(_NEIGHBOURS, square.shape[1]), largest=False)
        sums += (-square).exp().sum(1, keepdim=True).cpu()
        values.append(best.values.cpu())
        columns.append(first + best.indices.cpu())
    return torch.cat(columns, 1).gather(1, torch.cat(values, 1).topk(_NEIGHBOURS, largest=False).indices), sums


if __name__ == "__main__":
    main()
