"""The table of tensor-core instructions, and the inline PTX that wraps a wgmma of any width."""

from dataclasses import dataclass
from typing import NamedTuple

from .layouts import STEP_BYTES

WGMMA_CAPABILITY = 90  # only Hopper has the wgmma instruction


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that one block may ask for

    @property
    def truncation(self) -> float:
        """The units of float32 that a tensor core's accumulator loses at each step, if the terms have one sign.

        It adds a block of products at a time, and truncates each a few bits below the last bit of the largest. Hopper
        and later add 16 products and keep two extra bits; Ampere and Ada add 8 and keep one (Khattak and Mikaitis,
        arXiv:2512.07004). Turing is assumed to add 4 and keep one. tests/formulas/test_rounding.py derives the figures.
        """
        return 0.9 if self.capability >= 90 else 2.0 if self.capability >= 80 else 2.4


# A block's most shared memory in KiB, by capability, from the CUDA programming guide and CCCL's arch_traits.h.
# A GPU that is present is asked instead.
_SHARED = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
GPUS = {capability: Gpu(capability, 1024 * size) for capability, size in _SHARED.items()}


@dataclass(frozen=True)
class Instruction:
    format: str
    element_bytes: int
    capability: int  # the first architecture that has it

    @property
    def depth(self) -> int:
        """The features that one instruction takes of each point."""
        return STEP_BYTES // self.element_bytes

    @property
    def accumulator(self) -> str:
        return {1: "int", 8: "double"}.get(self.element_bytes, "float")

    @property
    def accumulator_bytes(self) -> int:
        return max(self.element_bytes, 4)

    def is_fast_on(self, capability: int) -> bool:
        """Whether it beats the ordinary units on this architecture. For fp64, it does so only on data-centre chips."""
        return capability in (80, 90, 100) if self.format == "f64" else capability >= self.capability


INSTRUCTIONS = {
    instruction.format: instruction
    for instruction in (
        Instruction("f16", element_bytes=2, capability=75),
        Instruction("bf16", element_bytes=2, capability=80),
        Instruction("tf32", element_bytes=4, capability=80),
        Instruction("f64", element_bytes=8, capability=80),
        Instruction("u8", element_bytes=1, capability=80),
        Instruction("s8", element_bytes=1, capability=80),
        Instruction("float", element_bytes=4, capability=0),  # float and double are for kernels/fma.cuh
        Instruction("double", element_bytes=8, capability=0),
    )
}


def wgmma_wrapper(name: str, instruction: Instruction, columns: int) -> str:
    """A struct whose `run` takes 64 rows, from registers or from a descriptor, against a descriptor of columns."""
    form = instruction.format
    total = instruction.accumulator
    count = columns // 2  # the accumulators that each thread has
    result, register = ("s32", "r") if total == "int" else ("f32", "f")
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k{instruction.depth}.{result}.{form}.{form}"

    def run(adds: bool, is_held: bool) -> str:
        sums = ", ".join(f'"{"+" if adds else "="}{register}"(sums[{k}])' for k in range(count))
        rows = ", ".join(f'"r"(rows[{k}])' for k in range(4)) if is_held else '"l"(rows)'
        operands = f"{_places(0, count)}, {_places(count + 1, 4) if is_held else f'%{count + 1}'}, %{count}"
        kind = "const u32*" if is_held else "i64"
        untransposed = "" if form == "tf32" else ", 0" if is_held else ", 0, 0"
        options = "" if total == "int" else f", 1, 1{untransposed}"
        return f"""  static INLINE void run(Number<{adds:d}>, Sum* sums, {kind} rows, i64 columns) {{
    asm volatile("{opcode} {operands}, {adds:d}{options};"
                 : {sums}
                 : "l"(columns), {rows});
  }}"""

    runs = "\n".join(run(adds, is_held) for adds in (False, True) for is_held in (False, True))
    return f"struct {name} {{\n  using Sum = {total};\n  static constexpr int COLUMNS = {columns};\n{runs}\n}};"


def _places(first: int, count: int) -> str:
    """A PTX vector of consecutive operands of an `asm` statement."""
    return "{" + ",".join(f"%{k}" for k in range(first, first + count)) + "}"
