"""The kernels that build a pattern and its tasks on a GPU, against PyTorch's operations on the host."""

import pytest
import torch

from redux.runtime import ragged
from redux.runtime.cuda import patterns

from ..conftest import needs_gpu
from .test_ranges import pattern, visits

pytestmark = [needs_gpu, pytest.mark.parametrize("device", ["cuda"])]


def test_a_ragged_batch_is_built_as_on_the_host(device):
    """Every third case has one entry changed, which mostly makes it no ragged batch."""
    verdicts = set()
    for case in range(60):
        count, dtype = [1, 5, 700][case // 20], [torch.int32, torch.int64][case % 2]
        edges = torch.cat([torch.zeros(1), torch.randint(1, 9, (count,)).cumsum(0)]).to(dtype)
        rows, intervals = int(edges[-1]), torch.randint(51, (2, count), dtype=dtype).sort(0).values.T
        arrays = [edges.unfold(0, 2, 1).clone(), torch.arange(1, count + 1), intervals]
        if case % 3 == 0:
            changed = arrays[case // 3 % 3]
            changed[tuple(int(torch.randint(size, ())) for size in changed.shape)] += [-60, -1, 1, 60][case % 4]
        want, got = ragged.build(*arrays, rows, 50), patterns.ragged(*(a.to(device) for a in arrays), rows, 50)
        verdicts.add(want is None)
        assert (got and got.sizes) == (want and want.sizes)
        for name in ("edges", "starts", "lengths", "intervals") if want else ():
            assert torch.equal(getattr(got, name).cpu(), getattr(want, name))
    assert verdicts == {False, True}


def test_tasks_visit_each_kept_pair_once(device):
    for case in range(24):
        (rows, columns), alignment = torch.randint(1, 600, (2,)).tolist(), [1, 64][case % 2]
        ranges, mask = pattern(rows, columns)
        block_rows = [64, 128, 1024][case % 3]
        work = patterns.whole_bands(
            ranges.pattern.blocks(rows, columns, torch.empty(0, device=device).device).csr, block_rows, alignment
        )
        work = work._replace(tasks=work.tasks.cpu(), intervals=work.intervals.cpu())
        assert torch.equal(visits(work, rows, columns), mask[..., 0].float())
        assert all(end - (first - first % alignment) <= block_rows for first, end, *_ in work.tasks.tolist())
        assert sorted(row for first, end, *_ in work.tasks.tolist() for row in range(first, end)) == list(range(rows))
