"""The GPU's sort of keys, against PyTorch's."""

import pytest
import torch

from redux.runtime.cuda import driver, sorting

from ..conftest import needs_gpu


@needs_gpu
@pytest.mark.quick
@pytest.mark.parametrize("distinct", [1, 50, 2**63 - 1])
def test_keys_are_sorted_stably(distinct):
    for shape in [(1, 1), (3, 5), (2, 1023), (1, 1024), (3, 1025), (2, 4096), (1, 4097), (5, 20_001), (1, 1_100_000)]:
        keys = torch.randint(distinct, shape, device="cuda")
        want = torch.sort(keys, stable=True)
        both, spare = (keys.new_empty(sorting.BYTES * keys.numel(), dtype=torch.uint8) for _ in range(2))
        got, order = both.tensor_split([keys.nbytes])
        got.view(torch.int64).copy_(keys.flatten())
        with driver.Current(keys.device) as stream:
            sorting.sort(both.data_ptr(), spare.data_ptr(), *shape, keys.device, stream)
        assert torch.equal(got.view(torch.int64), want.values.flatten())
        assert torch.equal(order.view(torch.int32).long(), want.indices.flatten())
