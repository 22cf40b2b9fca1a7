"""Processes that form a group on loopback, and run whatever function they are sent."""

import faulthandler
import itertools
import multiprocessing.connection
import os
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from redux.ops import request

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = 240  # seconds, after which a rank counts as hung


class Ranks:
    def __init__(self, size, backend, folder):
        self.size, self.backend, self.stores = size, backend, (folder / f"store{n}" for n in itertools.count())
        self.processes, self.is_sound = [], False

    def start(self):
        self.close()
        context, size, store = multiprocessing.get_context("spawn"), self.size, next(self.stores)
        self.pipes, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            context.Process(target=serve, args=(rank, size, self.backend, store, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process in self.processes:
            process.start()

    def run(self, function, *arguments):
        """Each rank calls function(group, *arguments), with the same seed. After a failure, new ranks take over."""
        if not self.is_sound:
            self.start()
        self.is_sound = False
        for pipe in self.pipes:
            pipe.send((function, arguments))
        for _ in self.pipes:
            ready = multiprocessing.connection.wait(self.pipes, PATIENCE)
            assert ready, "a rank hangs"
            failure = ready[0].recv()
            assert failure is None, failure
        self.is_sound = True

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def serve(rank, size, backend, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK, NCCL_IB_DISABLE="1")
    if backend == "nccl":
        os.environ["NCCL_HOSTID"] = f"rank{rank}"  # as on separate machines, ranks may then share a GPU
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_num_threads(1)
    request.host_data.uses_gpu = False
    dist.init_process_group(backend, store.as_uri(), timedelta(seconds=PATIENCE), size, rank)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        faulthandler.dump_traceback_later(PATIENCE - 10)  # shows where it hangs
        try:
            function(dist.group.WORLD, *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
        faulthandler.cancel_dump_traceback_later()
