"""Time some of the CPU's workloads on 1, 2, 4, ... threads, up to PyTorch's number."""

import argparse
from functools import partial

import torch

from redux import LazyTensor
from redux.ops import request

from . import store, tables, workloads
from .measure import print_header, print_row, warm_seconds

_WORKS = ["gauss-d3", "gauss-d64", "gauss-d3-all-grads", "flower-gauss", "scan-*", "batched-knn-d3", "knn-d64-k10"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=_WORKS, help="which workloads, such as 'gauss-*'")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    device, most = torch.device("cpu"), torch.get_num_threads()
    request.host_data.uses_gpu = False
    for number, workload in enumerate(workloads.matching(workloads.CPU, arguments.patterns, parser.error)):
        torch.manual_seed(0)
        call, figures = partial(workload.formula.run, LazyTensor, *workload.data(device)), {}
        for count in sorted({most, *(2**power for power in range(most.bit_length()))}):
            torch.set_num_threads(count)
            call()
            figures[str(count)] = warm_seconds(call, device) * 1e3
        row = store.measured(workload.label, "redux", device, figures)
        if number == 0:
            print_header(*tables.thread_cells(row))
        print_row(*tables.thread_cells(row).values())
        store.save(arguments.save, "threads", [row])


if __name__ == "__main__":
    main()
