"""What the generated code may assume of a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that one block may ask for


# In KiB, from the CUDA programming guide and CCCL's arch_traits.h. A GPU that is present is asked instead.
_SHARED = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
GPUS = {capability: Gpu(capability, 1024 * size) for capability, size in _SHARED.items()}
