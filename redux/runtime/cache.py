"""Compiled CUDA kernels on disk. An entry that is damaged, gone or cannot be written only costs time."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

_DEFAULT_MB = 256  # some thousands of kernels
_TRIMS = 32  # the folder is scanned about this many times while a whole cache's worth of bytes is written
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """The cache's folder: REDUX_CACHE_DIR, or else the platform's own place for caches."""
    return Path(os.environ.get("REDUX_CACHE_DIR") or user_cache_dir("redux", appauthor=False))


def most_bytes() -> int:
    """The limit on the cache's size, which REDUX_CACHE_MB sets."""
    given = os.environ.get("REDUX_CACHE_MB") or str(_DEFAULT_MB)
    if not given.isdecimal():
        raise ValueError(f"REDUX_CACHE_MB is the size of the kernel cache in whole megabytes, not {given!r}")
    return int(given) * 10**6


def read(key: str) -> bytes | None:
    """The cubin stored under `key`, or None if it is missing or fails the checksum that precedes it.

    A hit sets the file's modification time, by which `trim` evicts.
    """
    path = _path(key)
    found = None
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            found = entry[_DIGEST_BYTES:]
            os.utime(path)
    return found


def write(key: str, binary: bytes) -> None:
    """Stores a cubin under `key` by an atomic rename, and now and then trims the cache."""
    path = _path(key)
    limit = most_bytes()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
        # Trim with a probability in proportion to the entry's size. The name is a hash, so it serves as the random
        # number, and processes share no counter.
        if int(path.stem, 16) % max(limit // _TRIMS, 1) <= len(binary):
            trim(limit)


def entries() -> list[tuple[str, int]]:
    """The path and size of each cubin, the most recently used first. Other files in the folder are ignored."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as files:
        for file in files:
            if len(file.name) == len(_name("")) and file.name.endswith(".cubin"):
                with suppress(FileNotFoundError):  # another process trims too
                    found.append((file.stat().st_mtime_ns, file.path, file.stat().st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def trim(limit: int) -> None:
    """Evict the least recently used cubins until the cache is under `limit` bytes."""
    for path, size in entries():
        limit -= size
        if limit <= 0:
            Path(path).unlink(missing_ok=True)


def _path(key: str) -> Path:
    return folder() / _name(key)


def _name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
