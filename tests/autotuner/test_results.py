"""The file of results."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilec
import tilec.language as T
from tests.autotuner import support
from tests.autotuner.support import DELAYS, Watcher, tuned
from tilec.autotuner import ResultsError, machine
from tilec.autotuner.recipes import Recipe
from tilec.autotuner.results import Results, read
from tilec.hardware.targets import TARGETS

VERSION_1 = Path(__file__).parent / "data" / "results_v1.json"


def fill(n, threads=32, value=1):
    @T.prim_func
    def fill_kernel(Out: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n):
                Out[i] = value

    return fill_kernel


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """lookup(...) in a copy of the file of version 1, on the card and the toolchain that it names."""
    monkeypatch.setattr(tilec, "__version__", "0.1.0")
    # A program's digest may change from one release to the next, and the format may not.
    digest = Recipe.of(fill(256), {}, TARGETS["sm_90a"]).fingerprint
    (path := tmp_path / "tuned.json").write_text(VERSION_1.read_text().replace("0f3bab6892d20ff8", digest))

    def lookup(n=256, card="Clocked", nvcc="13.0.88", factory=fill, values=(32, 64, 128), **options):
        at_hand = machine.Machine(card, TARGETS["sm_90a"], nvcc, support.ClockedRig, True)
        monkeypatch.setattr(machine, "this_machine", lambda: at_hand)
        function = tilec.autotune(threads=values, results=path, **options)(tilec.jit(factory, out_idx=0))
        return function.lookup(n)

    lookup.path = path
    return lookup


def test_a_file_of_version_1_is_read(shipped):
    found = shipped()
    assert (found.config, found.origin, len(found.candidates)) == ({"threads": 32}, "stored", 3)
    assert found.latency == json.loads(VERSION_1.read_text())["results"][0]["best"]["ms"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_have_passed_through_windows(shipped, encoding):
    shipped.path.write_text(shipped.path.read_text(), encoding, newline="\r\n")
    assert shipped().config == {"threads": 32}


def test_a_result_is_not_used_too_widely(shipped):
    def edited(n, threads=32, value=1):
        return fill(n, threads, value + 1)

    edited.__name__ = "fill"
    changes = [{"n": 128}, {"card": "Other"}, {"nvcc": "13.1.0"}, {"factory": edited}, {"values": (32, 64)}]
    for change in [*changes, {"ref_prog": lambda: None}, {"fresh": True}]:
        assert shipped(**change) is None, change


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: text[:300], "damaged: not JSON"),
        (lambda text: f"<<<<<<< ours\n{text}=======\n{text}>>>>>>> theirs\n", "merge conflict"),
        (lambda text: text.replace('"ms": 0.012', '"ms": null', 1), 'no valid "best"'),
        (lambda text: "[]", 'lacks "format"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "of version 2, and this tilec reads up to 1"),
        (lambda text: text.replace('"trials"', '"trails"'), 'result 1 has no valid "trials"'),
        (lambda text: text.replace('"threads": 32', '"threads": 33'), "is not in its space"),
    ],
)
def test_a_damaged_file_is_reported_and_kept(shipped, spoil, complaint):
    shipped.path.write_text(text := spoil(shipped.path.read_text()))
    with pytest.raises(ResultsError, match=complaint):
        shipped()
    assert shipped.path.read_text() == text


def test_a_damaged_file_in_the_cache_is_kept_and_the_search_goes_on(card):
    (path := tuned(DELAYS[:1])(32).tuning.path).write_text("{")
    with pytest.warns(tilec.TilecWarning, match="will not be stored.*damaged"):
        assert tuned(DELAYS[:1])(32).latency > 0
    assert path.read_text() == "{"


def test_an_interrupted_search_goes_on_where_it_stopped(card, tmp_path, monkeypatch):
    path, save = tmp_path / "new" / "tuned.json", Results.save

    def save_and_stop(self, entry):
        save(self, entry)
        if len(entry["trials"]) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Results, "save", save_and_stop)
        tuned(results=path)(32)
    assert read(path)["results"][0]["best"] is None
    assert tuned(results=path, executor=(watcher := Watcher()))(32).config == {"delay": 1}
    assert watcher.timings == 1 and [each.name for each in path.parent.iterdir()] == ["tuned.json"]


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    entry = json.loads(VERSION_1.read_text())["results"][0]
    key, path = entry.pop("key"), tmp_path / "tuned.json"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: Results(path, key | {"sizes": {"n": n}}).save(entry), range(40)))
    assert sorted(each["key"]["sizes"]["n"] for each in read(path)["results"]) == list(range(40))
