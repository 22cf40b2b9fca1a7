"""Makes small calls skip, as only large ones would."""

from contextlib import contextmanager
from unittest import mock

from redux.runtime.cpu import choice, probes
from redux.runtime.cpu.backend import CpuBackend
from redux.runtime.cuda import skipping, skipping_choice


@contextmanager
def always_walking():
    """Calls of any size walk, whatever their data. The list that it yields gains the pilot's estimate for each."""
    seen, walk, attempt = [], skipping.Attempt.walk_into, CpuBackend._attempt

    def on_gpu(own, output):
        seen.append(own.share())
        return walk(own, output)

    def on_cpu(*arguments):
        own = attempt(*arguments)
        seen.append(own.share)
        return own

    with (
        mock.patch.multiple(
            skipping_choice, _LEAST_PAIRS=0, most_share=lambda passes, *_: 2 * bool(passes[0].skipping)
        ),
        mock.patch.multiple(choice, most_share=lambda *_: 2, may_walk=lambda _: True, ordering_pays=lambda *_: True),
        mock.patch.object(probes, "may_gain", lambda *_: True),
        mock.patch.object(skipping.Attempt, "walk_into", on_gpu),
        mock.patch.object(CpuBackend, "_attempt", on_cpu),
    ):
        yield seen
