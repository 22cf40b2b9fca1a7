"""The table of wmma instructions, and the inline PTX that wraps one."""

from dataclasses import dataclass

STEP_BYTES = 32  # the depth of every instruction below


@dataclass(frozen=True)
class Instruction:
    format: str
    element_bytes: int
    side: int  # it multiplies (side, depth) by (depth, side)
    operand_registers: int  # of a fragment of either operand, as PTX counts them
    types: str  # the suffix of wmma.mma
    capability: int  # the first architecture that has it

    @property
    def depth(self) -> int:
        return STEP_BYTES // self.element_bytes

    @property
    def accumulator_bytes(self) -> int:
        return 8 if self.format == "f64" else 4

    def is_fast_on(self, capability: int) -> bool:
        """Outside the data-centre chips, fp64 tensor cores are no faster than the ordinary units."""
        return capability in (80, 90, 100) if self.format == "f64" else capability >= self.capability


INSTRUCTIONS = {
    instruction.format: instruction
    for instruction in (
        Instruction("f16", element_bytes=2, side=16, operand_registers=8, types="f32.f32", capability=70),
        Instruction("bf16", element_bytes=2, side=16, operand_registers=4, types="f32.bf16.bf16.f32", capability=80),
        Instruction("tf32", element_bytes=4, side=16, operand_registers=4, types="f32.tf32.tf32.f32", capability=80),
        Instruction("f64", element_bytes=8, side=8, operand_registers=1, types="f64.f64.f64.f64", capability=80),
    )
}


def wrapper(instruction: Instruction) -> str:
    """`struct Mma`. Both operands lie a point to a line, and a result lies column by column.

    Offsets and pitches are bytes, and compile-time constants: the assembler then derives each lane's address once.
    """
    form, side, types = instruction.format, instruction.side, instruction.types
    shape = f"m{side}n{side}k{instruction.depth}"
    operand, operand_class = ("double", "d") if form == "f64" else ("u32", "r")
    accumulator, accumulator_class, stored = ("double", "d", "f64") if form == "f64" else ("float", "f", "f32")
    n, m = instruction.operand_registers, side * side // 32

    def load(fragment: str, layout: str, space: str) -> str:
        address, address_class = ("const char*", "l") if space == "global" else ("u32", "r")
        name, places, outputs = fragment.lower(), _places(0, n), _operands(f"={operand_class}", "to", n)
        return f"""template <int OFFSET, int PITCH>
  static INLINE void load({fragment}& to, {address} from) {{
    asm volatile("wmma.load.{name}.sync.aligned.{layout}.{shape}.{space}.{form} {places}, [%{n}+%{n + 1}], %{n + 2};"
                 : {outputs}
                 : "{address_class}"(from), "n"(OFFSET), "n"(PITCH / {instruction.element_bytes}) : "memory");
  }}"""

    loads = "\n  ".join([load("A", "row", "global"), load("A", "row", "shared"), load("B", "col", "shared")])
    d, a, b, result = _places(0, m), _places(m, n), _places(m + n, n), _places(1, m)
    sums, results = _operands(f"+{accumulator_class}", "d", m), _operands(accumulator_class, "d", m)
    rows, columns = _operands(operand_class, "a", n), _operands(operand_class, "b", n)
    return f"""struct Mma {{
  using Accumulator = {accumulator};
  static constexpr int SIDE = {side};
  struct A {{ {operand} r[{n}]; }};
  struct B {{ {operand} r[{n}]; }};
  struct D {{ {accumulator} r[{m}]; }};
  {loads}
  static INLINE void multiply(D& d, const A& a, const B& b) {{
    asm volatile("wmma.mma.sync.aligned.row.col.{shape}.{types} {d}, {a}, {b}, {d};"
                 : {sums}
                 : {rows},
                   {columns});
  }}
  template <int OFFSET, int PITCH>
  static INLINE void store(u32 to, const D& d) {{
    asm volatile("wmma.store.d.sync.aligned.col.{shape}.shared.{stored} [%0+%{m + 1}], {result}, %{m + 2};"
                 :: "r"(to), {results}, "n"(OFFSET), "n"(PITCH / {instruction.accumulator_bytes}) : "memory");
  }}
}};"""


def _places(first: int, count: int) -> str:
    return "{" + ",".join(f"%{k}" for k in range(first, first + count)) + "}"


def _operands(constraint: str, fragment: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({fragment}.r[{k}])' for k in range(count))
