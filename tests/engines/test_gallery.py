"""The formulas of benchmarks/gallery.py."""

import pytest
import torch

from benchmarks.gallery_formulas import GALLERY
from redux import LazyTensor

from ..support import operations
from ..support.contract import assert_holds
from ..support.dense import Dense


class Reference(Dense):
    def bspline(self, x, k):
        return Dense(operations.bspline(self.array, x.array, k))


@pytest.mark.parametrize("name", GALLERY)
def test_values_and_gradients(device, name):
    entry = GALLERY[name]
    data = entry.data(12 if name.startswith("soft-dtw") else 150, torch.device("cpu"))

    def results(wrap, *given):
        return [entry.run(wrap, *given), *(entry.gradients(wrap, *given) if entry.has_gradients else ())]

    got = [each.cpu() for each in results(LazyTensor, *(each.to(device) for each in data))]
    if got[0].is_floating_point():
        assert_holds(got, lambda *given: results(Reference, *given), data, len(got) - 1)
    else:
        assert torch.equal(got[0], entry.run(Reference, *data))
