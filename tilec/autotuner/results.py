"""The file of tuning results: `{"format": "tilec tuning results", "version": 1, "results": [...]}`. A result has:

- `key`: the function, its arguments, shapes, types, dynamic sizes, GPU and target, and digests of the traced program,
  its annotations and the space. The versions of tilec and nvcc are only recorded. It has no paths or line numbers.
- `best`: the winner's `config`, `ms`, `ref_ms` and program digest; null if the search was interrupted.
- `checked_against`, `max_trials`: a result is reused only by a search that is no stricter and no wider.
- `trials`: each `config` with its `ms`, or its `failure` and whether that `killed` a worker.

The file is replaced atomically after each trial, under a lock. An old winner stays until a search finishes, and unknown
fields are kept. An empty file counts as new.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilec.autotuner.keys import is_same
from tilec.errors import TilecError, TilecWarning, did_you_mean
from tilec.toolchain import cache

FORMAT, VERSION = "tilec tuning results", 1
CHECKS = ("nothing", "each other", "reference")  # weakest first
Entry = dict[str, Any]


class ResultsError(TilecError):
    """A file of tuning results cannot be read."""


class Results:
    """One key's entry in a file that other keys and other processes share."""

    def __init__(self, path: str | os.PathLike[str] | None, key: Mapping[str, Any]) -> None:
        self._key, self._is_own = dict(key), path is None
        self.path = None if path is None else Path(path).expanduser().resolve()
        if path is None and cache.is_cache_enabled():
            self.path = _in_cache(key["function"], cache.key_of(self._key)[:16])

    def load(self) -> list[tuple[Entry, Path]]:
        """The entries that may serve the key, the likeliest first, each with its file.

        A file that the user named must be whole. A damaged one in the cache only costs the time of a search.
        """
        if (path := self.path) is None:
            return []
        try:
            found = [(entry, path) for entry in read(path)["results"]]
        except ResultsError as error:
            if not self._is_own:
                raise
            self._give_up(str(error))
            return []
        if self._is_own and not any(entry.get("best") for entry, _ in found):
            # Another version of tilec or nvcc gives the same search another file.
            for sibling in sorted(set(path.parent.glob(f"{path.name.rpartition('-')[0]}-*.json")) - {path}):
                with contextlib.suppress(OSError, ResultsError):
                    if self._key["space"].encode() in sibling.read_bytes():
                        found += [(entry, sibling) for entry in read(sibling)["results"]]
        return sorted(found, key=lambda pair: not is_same(self._key, pair[0]["key"]))

    def why_empty(self) -> str:
        assert self.path is not None
        if self.path.exists():
            return "it holds no results"
        if not self.path.parent.is_dir():
            return f"there is no folder {self.path.parent}"
        guess = did_you_mean(self.path.name, [each.name for each in self.path.parent.glob("*.json")], most=1)
        return "there is no such file" + (f" ({guess.replace('Did', 'did', 1)})" if guess else "")

    def save(self, entry: Entry | None) -> None:
        """Replaces this key's unfinished entry, or removes it. A winner gives way only to another winner.

        A reader sees the old file or the new one, whenever this ends.
        """
        if (path := self.path) is None:
            return
        has_winner = entry is not None and entry["best"] is not None
        private = path.with_name(f".{path.name}.{os.urandom(8).hex()}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(path.parent):
                whole = read(path)
                entries: list[Entry] = []
                replaced: Entry = {}
                for each in whole["results"]:
                    if is_same(self._key, each["key"]) and (has_winner or not each.get("best")):
                        replaced |= each  # its fields that are not tilec's stay
                    else:
                        entries.append(each)
                if entry is not None:
                    entries.append(replaced | {"key": self._key, **entry})
                elif not replaced:
                    return
                whole["results"] = sorted(entries, key=lambda each: json.dumps(each["key"]))
                with private.open("w", encoding="utf-8") as file:
                    print(json.dumps(whole, indent=2), file=file, flush=True)
                    os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, private)
                private.replace(path)
        except (OSError, ResultsError) as error:
            self._give_up(str(error))
        finally:
            with contextlib.suppress(OSError):
                private.unlink()

    def _give_up(self, why: str) -> None:
        warnings.warn(f"this tuning result will not be stored: {why}", TilecWarning, stacklevel=1)
        self.path = None

    def damaged(self, why: str) -> ResultsError:
        return _damaged(self.path, why)


def _in_cache(function: str, digest: str) -> Path:
    name = "".join(each for each in function if each.isalnum() or each == "_")[:60]
    return cache.directory() / "tuning" / f"{name}-{digest}.json"


def was_ever_tuned(function: str) -> bool:
    """Whether the cache holds any result for a function of this name. A look-up would first trace its candidates."""
    pattern = _in_cache(function, "*")
    return any(pattern.parent.glob(pattern.name))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder itself is the lock, so that no file is left to commit by mistake."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # where there are no locks, a writer may lose an entry, but spoils nothing
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def read(path: Path) -> dict[str, Any]:
    """What a later release may have added within this version is kept."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except OSError as error:
        raise ResultsError(f"the tuning results {path} cannot be read: {error.strerror}") from None
    if not content.strip():
        return {"format": FORMAT, "version": VERSION, "results": []}
    try:
        whole = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        is_conflict = b"\n=======" in content
        raise _damaged(path, "it has an unresolved merge conflict" if is_conflict else f"not JSON: {error}") from None
    if not isinstance(whole, dict) or whole.get("format") != FORMAT:
        raise _damaged(path, f'it lacks "format": "{FORMAT}"')
    if isinstance(version := whole.get("version"), int) and version > VERSION:
        problem = f"the tuning results {path} are of version {version}, and this tilec reads up to {VERSION}"
        raise ResultsError(problem, None, "The file is left as it is. Upgrade tilec, or name another file.")
    if version != VERSION or not isinstance(whole.get("results"), list):
        raise _damaged(path, f'it needs "version": {VERSION} and a list of "results"')
    for number, entry in enumerate(whole["results"], 1):
        if part := _bad_part(entry):
            raise _damaged(path, f'result {number} has no valid "{part}"')
    return whole


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two fields with one name only the last would be read, and written back."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f'an object has "{Counter(name for name, _ in pairs).most_common(1)[0][0]}" twice')
    return fields


def _bad_part(entry: Any) -> str | None:
    def is_time(value: object) -> bool:
        return value is None or (isinstance(value, int | float) and 0 <= value < math.inf)

    def is_trial(trial: Any) -> bool:
        has_config = isinstance(trial, dict) and isinstance(trial.get("config"), dict)
        if not has_config or "failure" in trial:
            return has_config and isinstance(trial["failure"], str) and "ms" not in trial
        return trial.get("ms") is not None and is_time(trial["ms"])

    if not isinstance(entry, dict) or not isinstance(key := entry.get("key"), dict):
        return "key"
    best, trials = entry.get("best"), entry.get("trials")
    is_valid = {
        "key": all(isinstance(key.get(name), str) for name in ("function", "program", "card", "target", "space")),
        "sizes": isinstance(sizes := key.get("sizes"), dict) and all(isinstance(n, int) for n in sizes.values()),
        "best": best is None
        or (
            is_trial(best)
            and "failure" not in best
            and isinstance(best.get("program"), str)
            and is_time(best.get("ref_ms"))
        ),
        "checked_against": entry.get("checked_against") in CHECKS,
        "max_trials": isinstance(entry.get("max_trials"), int),
        "trials": isinstance(trials, list) and all(map(is_trial, trials)),
    }
    return next((part for part, valid in is_valid.items() if not valid), None)


def _damaged(path: Path | None, why: str) -> ResultsError:
    advice = "The file is left as it is. Mend it, restore it, or move it away to tune again."
    return ResultsError(f"the tuning results {path} are damaged: {why}", None, advice)
