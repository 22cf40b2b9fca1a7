"""CUDA source to a cubin, through NVRTC and a cache on disk. It needs no GPU, no toolkit and no C++ compiler."""

import hashlib
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..codegen.instructions import WGMMA_CAPABILITY
from ..codegen.source import headers

# Per pair, float32 division and square root are within 2 ulp, and have no slow path. Subnormal numbers are kept.
PER_PAIR = ("--prec-div=false", "--prec-sqrt=false")
# Values that are ranked have the same bits in every kernel, so nothing is fused but by name.
PER_RANKED_PAIR = (*PER_PAIR, "--fmad=false")
# Per point, each operation is rounded by itself: a value that is both tabulated and centred is then one number.
PER_POINT = ("--fmad=false",)
_COMMON = ("--std=c++17", "-default-device")
_DIGEST_BYTES = hashlib.sha256().digest_size
_loading = threading.Lock()


def cubin(source: str, capability: int, *flags: str) -> bytes:
    """An entry of the cache opens with its own checksum. One that is damaged or cannot be written only costs time."""
    key = repr((source, headers(), _COMMON, flags, capability, _nvrtc().getVersion()))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    binary, _ = compile_source(source, capability, *flags)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
    return binary


def cache_folder() -> Path:
    return Path(os.environ.get("REDUX_CACHE_DIR") or os.path.expanduser("~/.cache/redux"))


def compile_source(source: str, capability: int, *flags: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    nvrtc = _nvrtc()
    names, texts = [name.encode() for name in headers()], [text.encode() for text in headers().values()]
    architecture = f"sm_{capability}a" if capability == WGMMA_CAPABILITY else f"sm_{capability}"
    program = nvrtc.createProgram(source, "redux.cu", texts, names)
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", *_COMMON, *flags])
        # CuPy drops the last byte, a 0, as if it ended a string. Disassemblers need it back.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile for sm_{capability}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def _nvrtc() -> Any:
    """The first call loads the library. If two threads do that at once, it never finds its built-ins."""
    with _loading:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    return nvrtc
