"""What the generated code may assume of a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that one block may ask for

    @property
    def truncation(self) -> float:
        """The units of float32 that a tensor core's accumulator loses at each step, if the terms have one sign.

        It adds a block of products at a time, and cuts each off a few bits below the largest one's last. Hopper and
        later take 16 and keep two such bits, Ampere and Ada 8 and one (Khattak and Mikaitis, arXiv:2512.07004). Turing
        is taken as 4 and one. tests/test_rounding.py derives the figures from that.
        """
        return 0.9 if self.capability >= 90 else 2.0 if self.capability >= 80 else 2.4


# In KiB, from the CUDA programming guide and CCCL's arch_traits.h. A GPU that is present is asked instead.
_SHARED = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
GPUS = {capability: Gpu(capability, 1024 * size) for capability, size in _SHARED.items()}
