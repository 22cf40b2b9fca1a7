"""What the generated code may assume of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that one block may ask for
