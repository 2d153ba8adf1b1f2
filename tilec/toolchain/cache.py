"""A content-addressed store that any number of processes can share. Whatever goes wrong with it is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
from pathlib import Path

from tilec.errors import ToolchainError

_FORMAT = "v1"  # entries of another format lie in another folder
_DEFAULT_MB = 2000
_LOOKS = 50  # at the size of the folder, while as many bytes as it may hold are written: the keys are random
_log = logging.getLogger("tilec")
_enabled = True


def enable_cache() -> None:
    """Keep builds on disk, and reuse them. This is the default."""
    global _enabled
    _enabled = True


def disable_cache() -> None:
    """Neither read nor write builds on disk."""
    global _enabled
    _enabled = False


def is_cache_enabled() -> bool:
    """Whether this process uses the cache of builds."""
    return _enabled


def directory() -> Path:
    if chosen := os.environ.get("TILEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilec")


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _path(key: str) -> Path:
    return directory() / _FORMAT / key


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str) -> bytes | None:
    if not _enabled:
        return None
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:32], entry[32:]
    if checksum != _checksum(key, payload):
        _log.info("the cache entry %s is damaged, and is built again", _path(key))
        return None
    with contextlib.suppress(OSError):
        os.utime(_path(key))  # the least recently used go first
    return payload


def store(key: str, payload: bytes) -> None:
    """Publishes the entry with one rename, so a reader sees all of it or nothing, and no lock is needed."""
    if not _enabled:
        return
    path, limit = _path(key), size_limit()
    private = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        private.write_bytes(_checksum(key, payload) + payload)
        private.replace(path)
    except OSError as error:
        _log.info("the build was not cached: %s", error)
    finally:
        with contextlib.suppress(OSError):
            private.unlink()
    if int.from_bytes(_checksum(key, b"")) % (limit // _LOOKS + 1) <= len(payload):
        _shrink_to(limit)


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("TILEC_CACHE_MB") or str(_DEFAULT_MB)
    try:
        if (limit := int(float(text) * 1e6)) >= 0:
            return limit
    except (ValueError, OverflowError):
        pass
    raise ToolchainError(f"TILEC_CACHE_MB must be a number of megabytes, such as {_DEFAULT_MB}, but is {text!r}")


def _shrink_to(limit: int) -> None:
    found = []
    for path in entries():
        with contextlib.suppress(OSError):  # other processes shrink it too
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda entry: -entry[0].st_mtime):
        if (limit := limit - status.st_size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def entries() -> list[Path]:
    """The builds of every format, and what interrupted writers left. Nothing else in the folder is the cache's."""
    files = directory().glob("v[0-9]*/*")
    return [
        path for path in files if re.fullmatch(r"v\d+/[0-9a-f]{64}(\.\w+\.tmp)?", f"{path.parent.name}/{path.name}")
    ]
