"""A content-addressed store that any number of processes can share. Whatever goes wrong with it is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
from pathlib import Path

_FORMAT = "v1"  # entries of another format lie in another folder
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
    return payload


def store(key: str, payload: bytes) -> None:
    """Publishes the entry with one rename, so a reader sees all of it or nothing, and no lock is needed."""
    if not _enabled:
        return
    path = _path(key)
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


def entries() -> list[Path]:
    """The builds of every format, and what interrupted writers left. Nothing else in the folder is the cache's."""
    files = directory().glob("v[0-9]*/*")
    return [
        path for path in files if re.fullmatch(r"v\d+/[0-9a-f]{64}(\.\w+\.tmp)?", f"{path.parent.name}/{path.name}")
    ]
