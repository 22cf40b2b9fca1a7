"""The table of tensor-core instructions, and the inline PTX that wraps a wgmma of any width, or a WMMA."""

from dataclasses import dataclass
from typing import NamedTuple

from .layouts import PADDED_BYTES, STEP_BYTES, TILE_PITCH

WGMMA_CAPABILITY = 90  # only Hopper has the wgmma instruction
MMA_CAPABILITY = 75  # Volta, before it, has tensor cores only for WMMA


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most that one block may ask for

    @property
    def truncation(self) -> float:
        """The units of float32 that a tensor core's accumulator loses at each step, if the terms have one sign.

        It adds a block of products at a time, and truncates each a few bits below the last bit of the largest. Hopper
        and later add 16 products and keep two extra bits; Ampere and Ada add 8 and keep one (Khattak and Mikaitis,
        arXiv:2512.07004). Turing adds 4 and keeps one, and Volta none (Fasi, Higham, Mikaitis and Pranesh, PeerJ
        Computer Science 7:e330). tests/formulas/test_rounding.py derives the figures.
        """
        return next(loss for first, loss in ((90, 0.9), (80, 2.0), (75, 2.4), (0, 3.9)) if self.capability >= first)


# A block's most shared memory in KiB, by capability, from the CUDA programming guide and CCCL's arch_traits.h.
# A GPU that is present is asked instead.
_SHARED = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
GPUS = {capability: Gpu(capability, 1024 * size) for capability, size in _SHARED.items()}


@dataclass(frozen=True)
class Instruction:
    format: str
    element_bytes: int
    capability: int  # the first architecture that has it
    fast_on: tuple[int, ...] | None = None  # the architectures that have it at a full rate, if not all later ones do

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
        """Whether this architecture has it, and at a rate that beats the usual way to the same result."""
        return capability >= self.capability and (self.fast_on is None or capability in self.fast_on)


_FAST_ON_INTEGERS = tuple(capability for capability in GPUS if capability != 103)  # sm_103 has them at a token rate
_NATIVE_VABSDIFF = tuple(capability for capability in GPUS if capability < 120)  # later ones take four instructions

INSTRUCTIONS = {
    instruction.format: instruction
    for instruction in (
        Instruction("f16", element_bytes=2, capability=70),
        Instruction("bf16", element_bytes=2, capability=80),
        Instruction("tf32", element_bytes=4, capability=80),
        Instruction("f64", element_bytes=8, capability=80, fast_on=(80, 90, 100)),
        Instruction("u8", element_bytes=1, capability=80, fast_on=_FAST_ON_INTEGERS),
        Instruction("s8", element_bytes=1, capability=80, fast_on=_FAST_ON_INTEGERS),
        Instruction("codes", element_bytes=1, capability=70, fast_on=_NATIVE_VABSDIFF),  # for kernels/bytes.cuh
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


def wmma_wrapper(name: str, instruction: Instruction) -> str:
    """A struct that loads, multiplies and stores the fragments of a square of rows and columns (kernels/wmma.cuh)."""
    form, total = instruction.format, instruction.accumulator
    side, depth = (8, 4) if form == "f64" else (16, min(instruction.depth, 16))
    words = {"f16": 8, "bf16": 4, "tf32": 4, "u8": 2, "s8": 2, "f64": 1}[form]  # of an operand's fragment, by PTX
    shape = f"m{side}n{side}k{depth}"
    count = side * side // 32
    result, register = {"int": ("s32", "r"), "float": ("f32", "f"), "double": ("f64", "d")}[total]
    word, held = ("double", "d") if form == "f64" else ("u32", "r")
    types = f"{result}.{result}" if form == "f16" else f"{result}.{form}.{form}.{result}"

    def operands(constraint: str, array: str, size: int) -> str:
        return ", ".join(f'"{constraint}"({array}[{k}])' for k in range(size))

    def load(side_name: str, matrix: str, order: str, space: str) -> str:
        kind, constraint = ("u32", "r") if space == "shared" else ("const char*", "l")
        opcode = f"wmma.load.{matrix}.sync.aligned.{order}.{shape}.{space}.{form}"
        stride = PADDED_BYTES // instruction.element_bytes
        return f"""  static INLINE void load_{side_name}(Words& words, {kind} from) {{
    asm volatile("{opcode} {_places(0, words)}, [%{words}], {stride};"
                 : {operands("=" + held, "words", words)}
                 : "{constraint}"(from) : "memory");
  }}"""

    sums = _places(0, count)
    factors = f"{_places(count, words)}, {_places(count + words, words)}"
    return f"""struct {name} {{
  using Sum = {total};
  using Words = {word}[{words}];
  static constexpr int SIDE = {side}, PARTS = {instruction.depth // depth};
{load("rows", "a", "row", "global")}
{load("rows", "a", "row", "shared")}
{load("columns", "b", "col", "shared")}
  static INLINE void multiply(Sum* sums, const Words& rows, const Words& columns) {{
    asm("wmma.mma.sync.aligned.row.col.{shape}.{types} {sums}, {factors}, {sums};"
        : {operands("+" + register, "sums", count)}
        : {operands(held, "rows", words)},
          {operands(held, "columns", words)});
  }}
  static INLINE void store(u32 to, const Sum* sums) {{
    asm volatile("wmma.store.d.sync.aligned.row.{shape}.shared.{result} [%0], {_places(1, count)}, {TILE_PITCH};"
                 :: "r"(to), {operands(register, "sums", count)} : "memory");
  }}
}};"""


def _places(first: int, count: int) -> str:
    """A PTX vector of consecutive operands of an `asm` statement."""
    return "{" + ",".join(f"%{k}" for k in range(first, first + count)) + "}"
