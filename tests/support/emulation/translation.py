"""From a kernel's preprocessed CUDA to C++ for the host: each `asm` statement becomes what its instruction does."""

import re

_FLOAT = "*(float*)out[0]"
_ARGUMENT = "as<float>(in[0])"
_EXTREME = f"{_FLOAT} = std::isunordered({_FLOAT}, {_ARGUMENT}) ? NAN : {{}}({_FLOAT}, {_ARGUMENT});"
_COPY = "memcpy(shared + in[0], aligned((void*)in[1], 16), {});"
# By a part of the PTX. The first that matches counts.
_INSTRUCTIONS = {
    "ex2.approx.ftz": f"{_FLOAT} = flushed(exp2f({_ARGUMENT}));",
    "ex2.approx": f"{_FLOAT} = exp2f({_ARGUMENT});",
    "lg2.approx.ftz": f"{_FLOAT} = log2f(flushed({_ARGUMENT}));",
    "lg2.approx": f"{_FLOAT} = log2f({_ARGUMENT});",
    "rcp.approx.ftz": f"{_FLOAT} = flushed(1 / flushed({_ARGUMENT}));",
    "xorsign.abs": f"{_FLOAT} = (fabsf({_FLOAT}) > 1 ? copysignf(1, {_FLOAT}) : {_FLOAT}) * {_ARGUMENT};",  # of a unit
    "min.NaN": _EXTREME.format("fminf"),
    "max.NaN": _EXTREME.format("fmaxf"),
    "cvt.rn.f16x2": "*(uint32_t*)out[0] = narrowed(in[0]) | narrowed(in[1]) << 16;",
    "cvt.rn.f16.": "*(uint16_t*)out[0] = narrowed(in[0]);",
    "cvt.rn.bf16x2": "*(uint32_t*)out[0] = narrowed_bf16(in[0]) | narrowed_bf16(in[1]) << 16;",
    "cvt.rn.bf16.": "*(uint16_t*)out[0] = narrowed_bf16(in[0]);",
    "cvt.f32.f16": f"{_FLOAT} = widened(in[0]);",
    "mov.b32": "*(uint16_t*)out[0] = in[0], *(uint16_t*)out[1] = in[0] >> 16;",
    "smid": "*(uint32_t*)out[0] = blockIdx.x;",
    "bfind": "*(uint32_t*)out[0] = 31 - __clz(in[0]);",
    "setp.eq": "*(uint32_t*)out[0] |= in[0] ? 0 : in[1];",
    "cp.async.cg": _COPY.format(16),
    "cp.async.bulk": _COPY.format("in[2]"),
    "bar.sync 0": "emulated::arrive(0, in[0]);",
    "bar.sync": "emulated::arrive(in[0], in[1]);",
    "bar.arrive": "emulated::arrive(in[0], in[1], false);",
    "mbarrier.init": "mbarriers[in[0] / 8] = {(int)in[1], (int)in[1], 0};",
    "mbarrier.arrive": "mbarriers[in[0] / 8].arrive(in[1]);",
    "mbarrier.try_wait": "while (mbarriers[in[0] / 8].phase == in[1]) yield();",
    "vabsdiff4": "for (int n = 0; n < 32; n += 8) *(int*)out[0] += abs(int(in[0] >> n & 255) - int(in[1] >> n & 255));",
    **{
        f"wmma.load.{matrix}.{shape}.{space}": f"wmma_load_{form}(out, {start}in[0]);"
        for matrix in ("a.sync.aligned.row", "b.sync.aligned.col")
        for form, shape in (("f16", "m16n16k16"), ("f64", "m8n8k4"))
        for space, start in ((f"shared.{form}", "shared + "), (f"global.{form}", "(char*)"))
    },
    "row.col.m16n16k16.f32.f32": "wmma_f16(out, in);",
    "row.col.m8n8k4.f64": "wmma_f64(out, in);",
    "m16n16k16.shared.f32": "wmma_store<float, 16>(in);",
    "wmma.store.d.sync.aligned.row.m8n8k4": "wmma_store<double, 8>(in);",
    "ldmatrix": "ldmatrix(out, in);",
    "m16n8k16.row.col.f32.f16": "mma_f16(out, in);",
    "m16n8k4.row.col.f64": "mma_f64(out, in);",
    "wgmma.commit_group": "__syncwarp();",
    **dict.fromkeys(("fence", "wait_all", "setmaxnreg"), ""),
}
_ASM = re.compile(r'\basm(?: volatile)?\(((?:"[^"]*"|[^";])*)\);')
_OPERAND = re.compile(r'"([^"]+)"\s*(\([^"]*\))')


def for_the_host(source):
    """Each kernel NAME also gets the entry point `call_NAME`, which takes the address of its arguments."""
    source = _ASM.sub(_statement, source)
    source = re.sub(r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];", r"auto \2 = (\1*)emulated::shared;", source)
    kernels = re.findall(r"void (\w+)\(\s*const __grid_constant__ ([\w:]+)", source)
    entries = (f'extern "C" void call_{name}(const {kind}* at) {{ {name}(*at); }}' for name, kind in kernels)
    return "\n".join(['#include "matrices.h"', source, *entries])


def _statement(found):
    text, rest = re.fullmatch(r'((?:\s*"[^"]*")+)(.*)', found[1], re.DOTALL).groups()
    ptx = "".join(re.findall(r'"([^"]*)"', text))
    if not ptx:
        return ";"
    operands = _OPERAND.findall(rest)
    results = [(constraint, value) for constraint, value in operands if constraint[0] in "=+"]
    inputs = [value for constraint, value in operands if constraint[0] not in "=+"]
    body = next((code for part, code in _INSTRUCTIONS.items() if part in ptx), 'fail("an unknown instruction");')
    if "mma_async" in ptx and "f16" in ptx:
        body = (
            f"wgmma_f16<{'.bf16' in ptx:d}>(out, in, {len(results)}, {len(inputs) > 2:d}, {results[0][0][0] == '+':d});"
        )
    out = "".join(f"&{value}, " for _, value in results)
    given = "".join(f"emulated::bits{value}, " for value in inputs)
    body = re.sub(r"\b(shared|bits)\b", r"emulated::\1", body)  # the kernels have such names too
    return f"{{ void* out[] = {{{out}0}}; const uint64_t in[] = {{{given}0}}; using namespace emulated; {body} }}"
