"""Time reductions over the ranks of a group, beside each rank's arithmetic alone. Start it with torchrun."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from redux import Vi, Vj

from . import store
from .data import noise
from .formulas import GAUSS, neighbours, with_gradient
from .measure import errors, figure, print_header, print_row

_FEATURES = 64
_NEIGHBOURS = 10
_CALLS = 5


def _product(x: Tensor, y: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return ((-Vi(x).sqdist(Vj(y))).exp().sum(1, **options),)


def _gradients(x: Tensor, y: Tensor, **options: Any) -> tuple[Tensor, ...]:
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    return torch.autograd.grad(_product(x, y, **options)[0].sum(), (x, y))


def _neighbours(x: Tensor, y: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return (Vi(x).sqdist(Vj(y)).argKmin(_NEIGHBOURS, 1, **options),)


# Each work's function, its dense reference, and how many of a rank's rows it takes (None for all).
_WORKS = {
    "sum": (_product, GAUSS, None),
    "sum and both gradients": (_gradients, with_gradient(GAUSS), None),
    f"{_NEIGHBOURS} neighbours": (_neighbours, neighbours(_NEIGHBOURS, "euclidean"), None),
    "sum of one row": (_product, GAUSS, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node P -m benchmarks.ring", description=__doc__)
    parser.add_argument("--points", type=int, default=5000, help="the points on a side, over all the ranks")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    all_x, all_y = (noise(arguments.points, _FEATURES, device) for _ in "xy")
    x, y = all_x.tensor_split(size)[rank], all_y.tensor_split(size)[rank]
    ones = x.new_ones(arguments.points, 1)  # the references compute kernel @ b, so b = 1 gives the plain sum
    backend = "GPU" if device.type == "cuda" else "CPU"
    if rank == 0:
        print_header("Work", "Ranks", "ms", "Arithmetic alone, ms", "Worst row")
    for name, (work, reference, rows) in _WORKS.items():
        alone = partial(work, x[:rows], y, backend=backend)
        together = partial(alone, group=dist.group.WORLD)
        ms = _seconds(together, device) * 1e3
        arithmetic_ms = size * _seconds(alone, device) * 1e3
        # The formula is symmetric, so the gradient for y has the same reference as that for x, with the sides swapped.
        sides = zip(together(), [(x[:rows], all_y, ones), (y, all_x, ones)], strict=False)
        worst = x.new_tensor([errors(result, reference, data).worst_row for result, data in sides]).max()
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if rank == 0:
            print_row(name, size, figure(ms), figure(arithmetic_ms), f"{worst:.0e}")
            figures = {"ranks": size, "ms": ms, "arithmetic_ms": arithmetic_ms, "worst_row": worst.item()}
            figures["points"] = arguments.points
            store.save(arguments.save, "ring", [store.measured(name, f"redux-ranks-{size}", device, figures)])
    dist.destroy_process_group()


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The median time until the last rank has finished. The number of calls is fixed, since all ranks must agree."""
    times = []
    for _ in range(1 + _CALLS):
        dist.barrier()
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    main()
