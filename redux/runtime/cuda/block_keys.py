"""The keys by which skipping orders points on a GPU: places on a curve, with the rows before the columns."""

import torch
from torch import Tensor

from ..sparsity import BlockCSR

KEY_BITS = 62  # of a place on the curve


def within_blocks(keys: Tensor, csr: BlockCSR) -> Tensor:
    """Keys that move no row out of its band, and no column past an end of any interval: a block's number leads them."""
    cuts = csr.derived(_cuts)
    bits = len(cuts).bit_length()
    blocks = torch.bucketize(torch.arange(keys.shape[1], device=keys.device), cuts, right=True)
    return (keys >> (bits + 1)) | (blocks << (KEY_BITS - bits))


def _cuts(csr: BlockCSR) -> Tensor:
    """Where a block starts, among the rows and then the columns."""
    return torch.cat([csr.edges, csr.sizes.rows + csr.intervals.unique().long()])
