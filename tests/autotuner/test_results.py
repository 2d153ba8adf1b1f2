"""The file of results."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilec
import tilec.language as T
from tests.autotuner import stored_programs, support
from tests.autotuner.support import DELAYS, Watcher, tuned
from tilec.autotuner import ResultsError, digests, machine
from tilec.autotuner.results import Results, read
from tilec.hardware.targets import TARGETS
from tilec.options import Options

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
    (path := tmp_path / "tuned.json").write_text(VERSION_1.read_text())

    def lookup(n=256, card="Clocked", nvcc="13.0.88", factory=fill, values=(32, 64, 128), **options):
        at_hand = machine.Machine(card, TARGETS["sm_90a"], nvcc, support.ClockedTimer, True)
        monkeypatch.setattr(machine, "this_machine", lambda: at_hand)
        function = tilec.autotune(threads=values, **{"results": path} | options)(tilec.jit(factory, out_idx=0))
        return function.lookup(n)

    lookup.path = path
    return lookup


def test_a_file_of_version_1_is_read(shipped):
    found = shipped()
    assert (found.config, found.origin, len(found.candidates)) == ({"threads": 32}, "stored", 3)
    assert found.latency == json.loads(VERSION_1.read_text())["results"][0]["best"]["ms"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", stored_programs.CALLS)
def test_what_the_first_release_stored_is_used(name, monkeypatch):
    at_hand = machine.Machine("Clocked", TARGETS["sm_90a"], "13.9.1", support.ClockedTimer, True)
    monkeypatch.setattr(machine, "this_machine", lambda: at_hand)
    function, args = stored_programs.tuned(name, VERSION_1.with_name("programs_v1.json"))
    assert function.lookup(*args).origin == "stored"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_have_passed_through_windows(shipped, encoding):
    shipped.path.write_text(shipped.path.read_text(), encoding, newline="\r\n")
    assert shipped().config == {"threads": 32}


@pytest.mark.filterwarnings("error")
def test_a_winner_outlives_its_toolchain_and_the_order_of_its_space(shipped, monkeypatch):
    monkeypatch.setattr(tilec, "__version__", "7.0.0")
    for change in [{}, {"nvcc": "13.0.89"}, {"nvcc": "14.1.0"}, {"nvcc": None}, {"values": (128, 32, 64)}]:
        assert shipped(**change).config == {"threads": 32}, change
    assert shipped(fresh=True) is None


def test_so_does_one_in_the_cache(card, monkeypatch):
    first = tuned(DELAYS[:1])(32).tuning
    monkeypatch.setattr(tilec, "__version__", "7.0.0")
    again = tuned(DELAYS[:1]).lookup(32)
    assert (again.config, again.path) == (first.config, first.path)
    assert tuned(DELAYS[:1]).lookup(64) is None


def edited(n, threads=32, value=1):
    return fill(n, threads, value + 1)


def renamed(n, threads=32, value=1):
    return fill(n, threads, value + 2)


edited.__name__ = "fill"


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"n": 128}, 'arguments {"n": 256, "value": 1}, and this is {"n": 128'),
        ({"card": "Other"}, 'card "Clocked", and this is "Other"'),
        ({"card": None}, "there is no GPU here"),
        ({"factory": edited}, "the program or its options differ"),
        ({"factory": renamed}, 'function "fill", and this is "renamed"'),
        ({"values": (32, 64)}, "among other candidates"),
        ({"ref_prog": lambda: None}, "checked against 'each other', and these are against 'reference'"),
        ({"results": "tunde.json"}, r"no such file \(did you mean tuned.json\?\)"),
        ({"results": "elsewhere/tuned.json"}, "there is no folder .*elsewhere"),
    ],
)
def test_a_result_is_not_used_too_widely_and_a_miss_says_why(shipped, monkeypatch, change, why):
    monkeypatch.chdir(shipped.path.parent)
    with pytest.warns(tilec.TilecWarning, match=f"json has no tuning for .*{why}"):
        assert shipped(**change) is None


def padded(traits, name="padded"):
    """A factory whose program depends on `traits` in ways that its printed form, or its source, does not show."""

    def factory(n, threads):
        @T.prim_func
        def padded_kernel(A: T.Tensor((n,), "float32"), B: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=threads):
                tile = T.alloc_shared((32,), "float32")
                T.annotate_safe_value({A: traits.get("safe", 0)})
                T.annotate_layout({tile: tilec.Layout((32,), lambda i: [i ^ traits.get("twist", 1)])})
                T.copy(A[0:32], tile)
                for i in T.Parallel(32):
                    B[i] = tile[i] * traits.get("factor", 2)

        return padded_kernel

    factory.__name__ = name
    return tilec.jit(factory, out_idx=-1)


@pytest.mark.parametrize("unkeyed", [None, ["n"]])
def test_a_winner_is_not_served_to_a_program_that_has_changed(card, tmp_path, unkeyed):
    tune = tilec.autotune(threads=[32], rep=1, results=tmp_path / "tuned.json", do_not_specialize=unkeyed)
    with pytest.warns(tilec.TilecWarning, match="no such file"):
        tune(padded({}))(20)
    n = 24 if unkeyed else 20
    assert tune(padded({}, "padded" if unkeyed else "other")).lookup(n).config == {"threads": 32}
    for traits in ({"safe": 1}, {"twist": 2}, {"factor": 3}):
        with pytest.warns(tilec.TilecWarning, match="the program or its options differ"):
            assert tune(padded(traits)).lookup(n) is None


def test_a_winner_gives_way_only_to_another(tmp_path):
    whole = json.loads(VERSION_1.read_text()) | {"note": "ours"}
    (stored := whole["results"][0])["comment"] = "measured at night"
    (path := tmp_path / "tuned.json").write_text(json.dumps(whole))
    entry = {name: stored[name] for name in ("best", "checked_against", "max_trials", "trials")}
    results = Results(path, stored["key"])
    for _ in range(2):
        results.save(entry | {"best": None})
    assert [each["best"] for each in read(path)["results"]] == [stored["best"], None]
    results.save(None)
    assert read(path) == whole
    results.save(entry | {"max_trials": 2})
    assert read(path) == whole | {"results": [stored | {"max_trials": 2}]}


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: text[:300], "damaged: not JSON"),
        (lambda text: f"<<<<<<< ours\n{text}=======\n{text}>>>>>>> theirs\n", "merge conflict"),
        (lambda text: text.replace('"ms": 0.012', '"ms": null', 1), 'no valid "best"'),
        (lambda text: "[]", 'lacks "format"'),
        (lambda text: text.replace('"version": 1', '"version": 1, "results": []'), '"results" twice'),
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


def test_a_program_with_flags_keeps_the_digest_that_the_first_release_gave_it():
    @T.prim_func
    def kernel(Flag: T.Tensor((2,), "int32")):
        with T.Kernel(1):
            T.call_extern("handle", "__threadfence")
            T.atomic_store(Flag[1], T.atomic_load(Flag[0]))

    assert digests.fingerprint(digests.unguarded(kernel.program), Options()) == "1089856905b35fe5"
