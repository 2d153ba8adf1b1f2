"""An export on disk: written whole or not at all, and checked whole before any of it is used."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilec.errors import TilecError

FORMAT, VERSION, MANIFEST = "tilec export", 1, "manifest.json"
AGAIN = "Copy the folder again, or export the kernel again."
_WIDTH = 120
Content = str | bytes


class ExportError(TilecError):
    """An export cannot be written, or is missing, damaged or of a later format."""


def write_folder(
    path: Path, kernel: Mapping[str, Any], files: Mapping[str, Content], extras: Mapping[str, str]
) -> None:
    """`extras` are the user's to move or edit, so they get no checksum."""
    sums = {name: _digest(content) for name, content in files.items()}
    manifest = {"format": FORMAT, "version": VERSION, **kernel, "files": sums, "extras": list(extras)}
    manifest["checksum"] = checksum(manifest)
    try:
        place = Path(os.path.realpath(path))
        _require_replaceable(place)
        place.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=".tilec-export-", dir=place.parent))
        try:
            (work / "new").mkdir()
            for name, content in {**files, **extras, MANIFEST: _laid_out(manifest) + "\n"}.items():
                with open(work / "new" / name, "xb") as file:
                    file.write(content.encode() if isinstance(content, str) else content)
                    file.flush()
                    os.fsync(file.fileno())
            _swap(work / "new", place, work / "old")
        finally:
            shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise ExportError(f"the export {path} could not be written: {error}") from None


def _swap(new: Path, place: Path, old: Path) -> None:
    try:
        if place.exists():
            place.rename(old)
        new.rename(place)
    finally:
        if old.exists() and not place.exists():
            old.rename(place)


def _require_replaceable(place: Path) -> None:
    if not place.exists():
        return
    advice = "Nothing was changed. Choose a new or empty folder."
    if not place.is_dir():
        raise ExportError(f"{place} is a file, and an export is a folder", None, advice)
    if place.samefile(os.curdir):
        raise ExportError(f"{place} is the working directory, which an export would replace", None, advice)
    if present := {entry.name + "/" * entry.is_dir() for entry in place.iterdir()}:
        try:
            manifest = _read_manifest(place)
        except ExportError as error:
            raise ExportError(f"{place} is not empty, and is no intact export", None, error.message, advice) from None
        if foreign := sorted(present - {MANIFEST, *manifest["files"], *manifest["extras"]}):
            raise ExportError(f"{place} holds {foreign[0]}, which is no part of the export there", None, advice)


def read_folder(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest, and the text or bytes of each file that it vouches for."""
    manifest, files = _read_manifest(path), {}
    for name, digest in manifest["files"].items():
        if Path(name).name != name:
            raise damaged(path, f"its manifest lists {name}, which lies outside it")
        files[name] = _read(path, name)
        if _digest(files[name]) != digest:
            hint = "If git converts line endings here, add `*.cubin binary` to .gitattributes."
            raise damaged(
                path, f"{name} does not match its checksum", *([hint] if isinstance(files[name], bytes) else [])
            )
    return manifest, files


def damaged(path: Path, reason: str, *notes: str) -> ExportError:
    return ExportError(f"the export {path} is damaged: {reason}", None, *notes, AGAIN)


def _read_manifest(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path / MANIFEST):
        reason = f"has no {MANIFEST}" if os.path.isdir(path) else "is a file" if os.path.exists(path) else "is missing"
        raise ExportError(f"{path} is no export: it {reason}", None, "Pass the folder that kernel.export wrote.")
    try:
        manifest = json.loads(_read(path, MANIFEST))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"{MANIFEST} is not JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ExportError(f'{path} is no export: its {MANIFEST} does not say "format": "{FORMAT}"')
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        problem = f"the export {path} has format version {version}, and this tilec reads those up to {VERSION}"
        raise ExportError(problem, None, "Upgrade tilec, or export the kernel with this release.")
    if manifest.get("checksum") != checksum(manifest):
        raise damaged(path, f"{MANIFEST} does not match its checksum, so a value in it was changed")
    return manifest


def _read(path: Path, name: str) -> Content:
    """Text is read with any line ending, and with or without a byte order mark."""
    try:
        return (path / name).read_bytes() if name.endswith(".cubin") else (path / name).read_text("utf-8-sig")
    except UnicodeError:
        raise damaged(path, f"{name} is not UTF-8") from None
    except OSError as error:
        raise damaged(path, f"{name} cannot be read ({error.strerror})") from None


def checksum(manifest: Mapping[str, Any]) -> str:
    """Of the values alone, so that a formatter may lay them out anew."""
    values = {key: value for key, value in manifest.items() if key != "checksum"}
    return _digest(json.dumps(values, sort_keys=True, separators=(",", ":")))


def _digest(content: Content) -> str:
    if isinstance(content, str):
        content = content.replace("\r\n", "\n").replace("\r", "\n").encode()
    return hashlib.sha256(content).hexdigest()


def _laid_out(value: Any, indent: str = "", taken: int = 0) -> str:
    """JSON with each value on one line if it fits. A formula is never broken."""
    flat, inner = json.dumps(value), indent + "  "
    if isinstance(value, dict) and len(inner) + taken + len(flat) > _WIDTH:
        items = (f"{inner}{json.dumps(key)}: {_laid_out(x, inner, len(key) + 4)}" for key, x in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    return flat
