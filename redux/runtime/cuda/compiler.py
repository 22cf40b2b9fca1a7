"""CUDA source to a cubin, through NVRTC and a cache on disk. It needs no GPU, no toolkit and no C++ compiler."""

import threading
from typing import Any

from ...codegen.cuda.hardware import WGMMA_CAPABILITY
from ...codegen.cuda.headers import headers
from .. import cache

# Per pair, float32's `/` and `sqrt` are within 2 ulp and have no slow path; the exact ones go by name.
PER_PAIR = ("--prec-div=false", "--prec-sqrt=false")
# Nothing is fused but by name, so a value has the same bits in every kernel. Subnormal numbers are kept.
_COMMON = ("--std=c++17", "-default-device", "--fmad=false")
_loading = threading.Lock()


def cubin(source: str, capability: int, *flags: str) -> bytes:
    key = repr((source, headers(), _COMMON, flags, architecture(capability), version()))
    binary = cache.read(key)
    if binary is None:
        binary, _ = compile_source(source, capability, *flags)
        cache.write(key, binary)
    return binary


def compile_source(source: str, capability: int, *flags: str) -> tuple[bytes, str]:
    """Compiles without the cache. Returns what the driver loads, and the compiler's log."""
    return compile_for(architecture(capability), source, headers(), *flags)


def compile_for(target: str, source: str, included: dict[str, str], *flags: str) -> tuple[bytes, str]:
    """A cubin for a target "sm_..." or PTX for "compute_...", and the log. `included` has the headers by name."""
    nvrtc = _nvrtc()
    names, texts = [name.encode() for name in included], [text.encode() for text in included.values()]
    program = nvrtc.createProgram(source, "redux.cu", texts, names)
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={target}", *_COMMON, *flags])
        binary = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        # CuPy drops the last byte, a 0, as if it ended a string. Disassemblers need it back.
        return binary + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile for {target}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def architecture(capability: int) -> str:
    """NVRTC's target for a GPU. One that it lacks takes the PTX of an earlier one, which the driver compiles."""
    known = max((each for each in capabilities() if each <= capability), default=capability)
    if known != capability:
        return f"compute_{known}"
    return f"sm_{capability}a" if capability == WGMMA_CAPABILITY else f"sm_{capability}"


def capabilities() -> tuple[int, ...]:
    return tuple(_nvrtc().getSupportedArchs())


def version() -> tuple[int, int]:
    major, minor = _nvrtc().getVersion()
    return major, minor


def _nvrtc() -> Any:
    """The first call loads the library. If two threads do that at once, it never finds its built-ins."""
    with _loading:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    return nvrtc
