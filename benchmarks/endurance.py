"""Make many calls with changing sizes and parameters, and report the memory and the kernels that they accumulate."""

import argparse
import gc
import random
import time
from unittest import mock

import psutil
import torch

from redux import Vi, Vj
from redux.ops import request
from redux.runtime.cuda import compiler

from . import store, tables
from .measure import print_header, print_row

_FEATURES = 32
_MOST_POINTS = 3000
_REPORTS = 5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--points", type=int, default=_MOST_POINTS, help="the most points on a side")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    request.host_data.uses_gpu = False
    points = torch.randn(2, arguments.points, _FEATURES, device=device) / _FEATURES**0.5
    chance = random.Random(0)

    done = 0
    start = time.perf_counter()
    with mock.patch.object(compiler, "cubin", wraps=compiler.cubin) as loaded:
        for report in range(1, _REPORTS + 1):
            while done < arguments.calls * report // _REPORTS:
                _call(done, points, chance)
                done += 1
            figures = {"s": time.perf_counter() - start, **_memory(device)}
            figures |= {"kernels": loaded.call_count, "points": arguments.points}
            row = store.measured(f"{done:,}", "redux", device, figures)
            cells = tables.endurance_cells(row)
            if report == 1:
                print_header(*cells)
            print_row(*cells.values())
            store.save(arguments.save, "endurance", [row])


def _call(number: int, points: torch.Tensor, chance: random.Random) -> None:
    """A kernel product, a logsumexp with its gradient, a sum in three dimensions and a search take turns."""
    x, y = (side[: chance.randint(20, len(side))] for side in points)
    width = chance.uniform(0.5, 2)
    match number % 4:
        case 0:
            ((-Vi(x).sqdist(Vj(y)) / width).exp() / len(y)) @ y[:, :1]
        case 1:
            (-Vi(x.requires_grad_()).sqdist(Vj(y)) / width).logsumexp(1).sum().backward()
        case 2:
            (-Vi(x[:, :3]).sqdist(Vj(y[:, :3])) * width).exp().sum(0)
        case 3:
            (Vi(x).sqdist(Vj(y)) * width).argKmin(chance.randint(1, 20), 1)


def _memory(device: torch.device) -> dict[str, float]:
    gc.collect()
    figures = {"host_mb": psutil.Process().memory_info().rss / 1e6, "objects": len(gc.get_objects())}
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        reserved = torch.cuda.memory_reserved()
        figures["allocated_mb"] = torch.cuda.memory_allocated() / 1e6
        figures["reserved_mb"] = reserved / 1e6
        figures["other_gpu_mb"] = (total - free - reserved) / 1e6
    return figures


if __name__ == "__main__":
    main()
