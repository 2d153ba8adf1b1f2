import functools
import random
import re
import runpy

import pytest

import tilec
from examples.gemm import gemm
from tilec.toolchain import tools

CUDA = """\
extern "C" __global__ void f(
    float* A1,
    float* A2) {
  const int i_2 = threadIdx.x;
  const int i_3 = blockIdx.x;
  A1[i_2] = A2[i_3] - -1;
  __syncthreads();
  A2[i_2 - i_3] = 0;  // zero
  asm volatile("nanosleep.u32 1; // no comment");
}
"""


@functools.cache
def compiled(target="sm_90a", k=512):
    return tilec.compile(gemm(256, 256, k), target=target)


@pytest.fixture
def compare(tmp_path):
    def compare(old, new, suffix=".cu", **options):
        paths = [tmp_path / f"{name}{suffix}" for name in "ab"]
        for path, text in zip(paths, (old, new), strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tilec.diff(*paths, **options)

    return compare


def swapped(text, a, b):
    return re.sub(f"{re.escape(a)}|{re.escape(b)}", lambda match: b if match[0] == a else a, text)


@pytest.mark.parametrize(
    "new",
    [
        swapped(CUDA, "i_2", "i_3"),
        CUDA.replace("i_2", "i").replace("i_3", "i_17"),
        CUDA.replace("// zero", "/* one\n two */").replace("  const", '#line 7 "x.py"\n\n\tconst'),
        CUDA.replace("\n", "  \r\n").encode("utf-8-sig"),
    ],
)
def test_numbering_comments_and_spacing_are_no_change(compare, new):
    difference = compare(CUDA, new, count_moves=True)
    assert not difference and str(difference).endswith("The same at the stage cuda.")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("i_2 - i_3", "i_3 - i_2"),
        ("A1[i_2] = A2", "A2[i_2] = A1"),
        ("A2[i_3] - -1", "A2[i_3] --1"),
        ("no comment", "another"),
        ("= 0;", "= 1;"),
        ("  __syncthreads();\n", ""),
        ("float* A1,\n    float* A2", "float* A2,\n    float* A1"),
    ],
)
def test_what_changes_the_meaning_is_a_change(compare, old, new, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_NVCC", str(tmp_path / "absent"))  # the source is compared even so
    difference = compare(CUDA, CUDA.replace(old, new))
    assert difference and difference.removed == max(old.count("\n") + bool(new), 1)
    assert "nvcc was not found" in difference.notes[0]


def test_a_moved_line_counts_only_if_asked(compare):
    moved = CUDA.replace("  __syncthreads();\n", "").replace("  const int i_2", "  __syncthreads();\n  const int i_2")
    assert not compare(CUDA, moved) and str(compare(CUDA, moved)).endswith("but for 1 line moved.")
    difference = compare(CUDA, moved, count_moves=True)
    assert (difference.removed, difference.added, difference.moved) == (1, 1, 0)


def test_the_unified_diff_cites_the_lines_of_both_files(compare):
    new = "// moved down\n" + CUDA.replace("= 0;", "= 1;")
    *_, hunk, before, removed, added, after = compare(CUDA, new).to_text(context=1).splitlines()
    assert (hunk, before) == ("@@ -7,3 +8,3 @@", "   __syncthreads();") and after.startswith("   asm")
    assert (removed, added) == ("-  A2[i_2 - i_3] = 0;  // zero", "+  A2[i_2 - i_3] = 1;  // zero")


def test_real_ptx_is_the_same_under_any_renumbering_and_differs_by_any_operand(compare):
    ptx, choose = compiled().get_ptx(), random.Random(0)
    numbers = choose.sample(range(10_000), 10_000)
    renumbered = re.sub(r"(%(?:r|rd|f|p)|\$L__BB0_)(\d+)\b", lambda match: f"{match[1]}{numbers[int(match[2])]}", ptx)
    assert renumbered != ptx and not compare(ptx, renumbered, ".ptx", count_moves=True)
    for use in choose.sample(list(re.finditer(r", (%r\d+),", ptx)), 4):
        difference = compare(ptx, f"{ptx[: use.start(1)]}%r1{ptx[use.end(1) :]}", ".ptx")
        assert (difference.removed, difference.added) == (1, 1) or use[1] == "%r1"


def test_the_summary_speaks_as_explain_does():
    difference = tilec.diff(compiled("sm_90a"), compiled("sm_100a"))
    assert difference.facts["target"] == ("sm_90a", "sm_100a") and difference.facts["role issuer"][0] == "-"
    assert "wgmma" in difference.facts["gemm"][0] and "tcgen05" in difference.facts["gemm"][1]
    assert difference.instructions["wgmma.mma_async.m64n128k16"] == (8, 0)  # 128 x 128 x 64 in steps of 64 x 128 x 16
    assert "layout of a" not in difference.facts
    text = str(difference)
    assert text.index("What differs") < text.index("Instructions in the PTX") < text.index("\n--- ")


@pytest.mark.parametrize("stage", ["ir", "fold_clears", "scheduled", "cuda", "ptx", "sass"])
def test_every_stage_can_be_compared_and_saved(stage, tmp_path):
    try:
        stage == "sass" and tools.find("cuobjdump")
    except tilec.ToolchainError:
        pytest.skip("needs the `sass` extra")
    saved = tmp_path / f"old.{ {'cuda': 'cu', 'ptx': 'ptx', 'sass': 'sass'}.get(stage, 'ir') }"
    saved.write_text(compiled().get_stage(stage))
    assert not tilec.diff(saved, compiled(), stage, count_moves=True)
    assert tilec.diff(saved, compiled(k=1024), stage) and tilec.diff(compiled(), compiled(k=1024), stage)


def test_a_saved_source_is_built_for_its_counts_and_its_later_stages(tmp_path):
    compiled("sm_80").export_sources(tmp_path / "old.cu")
    compiled("sm_80").export_ptx(tmp_path / "old.ptx")
    live = tilec.diff(compiled("sm_80"), compiled())
    for name, stage in (("old.cu", "cuda"), ("old.ptx", "ptx")):
        difference = tilec.diff(tmp_path / name, compiled())
        assert (difference.stage, difference.instructions, difference.notes) == (stage, live.instructions, ())
        assert difference.facts == {name: live.facts[name] for name in ("target", "registers")}
    assert not tilec.diff(tmp_path / "old.cu", tmp_path / "old.ptx")
    with pytest.raises(tilec.ArgumentError, match="holds ptx, and has no stage cuda"):
        tilec.diff(tmp_path / "old.ptx", compiled(), "cuda")
    with pytest.raises(tilec.ArgumentError, match="cannot be timed"):
        tilec.diff(tmp_path / "old.cu", compiled(), time=True)


def test_another_compilers_source_gets_its_headers_by_flags(compare, tmp_path):
    (tmp_path / "own.h").write_text("#define ZERO 0\n")
    foreign = "#include <own.h>\n" + CUDA.replace("= 0;", "= ZERO; A1[9] = 1;")
    assert "own.h" in compare(CUDA, foreign).notes[0]
    assert compare(CUDA, foreign, flags=["-I", str(tmp_path)]).instructions["st.global"] == (2, 3)


def test_a_saved_file_cannot_hand_nvcc_a_path(compare, tmp_path):
    difference = compare(CUDA, f"// nvcc -cubin --use_fast_math -ccbin={tmp_path / 'absent'}\n{CUDA}")
    assert difference.added == 1 and difference.notes == ()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_a_file_in_another_encoding_is_refused_by_name(compare, encoding):
    with pytest.raises(tilec.ArgumentError, match=r"b\.cu is not UTF-8"):
        compare(CUDA, f"// größe\n{CUDA}".encode(encoding))


def test_tritons_ptx_is_counted_and_compared(tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    (tmp_path / "theirs.py").write_text(
        "import triton, triton.language as tl\n"
        "@triton.jit\n"
        "def square(x):\n"
        "    at = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]\n"
        "    tl.store(at, tl.dot(tl.load(at), tl.load(at)).to(tl.float16))\n"
    )
    source = triton.compiler.ASTSource(runpy.run_path(str(tmp_path / "theirs.py"))["square"], {"x": "*fp16"})
    ptx = triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ptx"]
    (tmp_path / "theirs.ptx").write_text(ptx)
    difference = tilec.diff(tmp_path / "theirs.ptx", compiled())
    assert difference.stage == "ptx" and difference.instructions["mma.sync.m16n8k16"] == (ptx.count("mma.sync"), 0)
    assert difference.facts["target"] == ("sm_80", "sm_90a")
    assert not tilec.diff(tmp_path / "theirs.ptx", tmp_path / "theirs.ptx")
