import functools
import json
import re
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from examples.specialised_gemm import specialised_gemm
from tests.explain.programs import gather, line_of, square, strided, transpose, two_kernels
from tilec.layout import make_full_bank_swizzled_layout, make_gemm_fragment_8x8
from tilec.runtime import driver
from tilec.runtime.functions import load_function
from tilec.sim.syntax import Instruction, read_functions
from tilec.toolchain import tools
from tilec.toolchain.file_names import cubin_with_paths

TARGETS = ["sm_80", "sm_90a", "sm_100a"]


@functools.cache
def compiled(target):
    return tilec.compile(gemm(256, 256, 512), target=target)


def at(facts, function, text):
    return [each for each in facts if each.loc.line == line_of(function, text)]


@pytest.mark.parametrize(
    ("target", "roles", "load", "instruction"),
    [
        ("sm_80", ["all threads"], "16-byte cp.async", "mma.sync.m16n8k16"),
        ("sm_90a", ["consumer", "producer"], "TMA load", "wgmma.mma_async.m64n128k16"),
        ("sm_100a", ["consumer", "producer", "issuer"], "TMA load", "tcgen05.mma"),
    ],
)
def test_roles_and_methods_are_those_of_the_ptx(target, roles, load, instruction):
    kernel = compiled(target)
    [facts] = kernel.explain().kernels
    assert [role.name for role in facts.roles] == roles
    [copy], [product] = at(facts.operations, gemm, "T.copy(A["), at(facts.operations, gemm, "T.gemm(")
    assert (copy.what, copy.role) == ("A to a", roles[min(1, len(roles) - 1)]) and copy.method.startswith(load)
    assert instruction in product.method and product.role == ("issuer" if "issuer" in roles else roles[0])
    assert sum(n for name, n in facts.instructions.items() if name.startswith(instruction)) == len(
        re.findall(rf"\b{instruction.rsplit('.m', 1)[0] if 'k16' in instruction else instruction}\.", kernel.get_ptx())
    )
    assert {(ring.buffer, ring.stages, ring.stage_bytes) for ring in facts.rings} >= {("a", 3, 16384), ("b", 3, 16384)}
    assert facts.resources.registers == kernel.usage[facts.entry].registers
    assert [span.size for span in facts.tensor_memory if span.stages == 1] in ([], [128])
    assert bool(facts.tensor_memory) == (target == "sm_100a")


@pytest.mark.parametrize("target", TARGETS)
def test_every_instruction_is_counted_that_the_simulator_parses(target):
    kernel = compiled(target)
    [facts] = kernel.explain().kernels
    body = read_functions(kernel.get_ptx())[facts.entry].body
    parsed = Counter(each.opcode.split(".")[0] for each in body if isinstance(each, Instruction))
    counted = Counter()
    for name, count in facts.instructions.items():
        counted[name.split(".")[0]] += count
    assert counted == parsed


def test_the_memory_map_is_the_one_in_the_source():
    kernel = compiled("sm_80")
    spans = {span.name: span for span in kernel.explain().kernels[0].shared_memory}
    declared = re.findall(r"const (\w+) = \(\w+\*\)\(shared_memory \+ (\d+)\)", kernel.get_kernel_source())
    assert {name: int(start) for name, start in declared} == {name: span.start for name, span in spans.items()}
    assert spans["staged"].size == 128 * 128 * 2 and spans["staged"].overlays


def test_occupancy_names_what_limits_it():
    resources = compiled("sm_80").explain().kernels[0].resources  # 96 KiB of the SM's 164
    assert (resources.blocks_per_sm, resources.limited_by, resources.occupancy) == (1, ("shared memory",), 4 / 64)


@pytest.mark.gpu
@pytest.mark.parametrize("program", [gemm(256, 256, 512), gemm(256, 256, 512, 64, 64, 32, 2), strided(1), transpose()])
def test_occupancy_is_what_the_driver_says(program):
    kernel, card = tilec.compile(program), driver.current_device()
    variant = kernel._variants.hopeful_build
    [launch] = variant.compiled.launches
    function = load_function(card, kernel._variants.cubin_for(variant, card), launch.entry, launch.shared_bytes)
    with card.current():
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        blocks = driver.call(query, function.handle, launch.threads, launch.shared_bytes)
    assert kernel.explain().kernels[0].resources.blocks_per_sm == blocks


@pytest.mark.parametrize(
    ("stride", "dtype", "ways"),
    [(0, "float32", 1), (2, "float32", 2), (3, "float32", 1), (32, "float32", 32), (8, "float16", 4)],
)
def test_bank_conflicts_are_those_that_the_simulator_meets(stride, dtype, ways):
    kernel = tilec.compile(strided(stride, dtype), out_idx=1, target="sm_80")
    [access] = at(kernel.explain().kernels[0].accesses, strided, "B[thread]")
    kernel.simulate(np.zeros(2048, dtype))
    [traffic] = [traffic for loc, traffic in kernel.last_report.lines.items() if loc.line == access.loc.line]
    assert access.ways == ways == traffic.wavefronts / traffic.ideal_wavefronts


@pytest.mark.parametrize(
    ("layout", "ways"),
    [(lambda i, j: (i, j), 8), (lambda i, j: i * 33 + j, 1), (lambda i, j: (i, j ^ i), 1), (None, 1)],
)
def test_conflicts_follow_the_layout_and_the_loads_that_nvcc_merges(layout, ways):
    kernel = tilec.compile(transpose(layout), out_idx=1, target="sm_80")
    explanation = kernel.explain()
    assert explanation.buffer("tile").decided_at.line == line_of(transpose, "annotate_layout" if layout else "B[j,")
    write, read = explanation.kernels[0].accesses
    kernel.simulate(np.zeros((32, 32), "float32"))
    [traffic] = [traffic for loc, traffic in kernel.last_report.lines.items() if loc.line == read.loc.line]
    assert write.ways == 1 and read.ways == ways == traffic.wavefronts / traffic.ideal_wavefronts


def test_addresses_that_data_picks_are_not_guessed():
    explanation = tilec.compile(gather(), target="sm_80").explain()
    assert [access.ways for access in at(explanation.kernels[0].accesses, gather, "picks[T")] == [None]
    assert "depends on the data" in str(explanation)


def test_each_layout_names_the_line_that_decided_it():
    for target in TARGETS:
        explanation = compiled(target).explain()
        assert {explanation.buffer(name).decided_at.line for name in ("a", "b", "acc")} == {line_of(gemm, "T.gemm(")}
    explanation = tilec.compile(two_kernels(), target="sm_80").explain()
    assert explanation.buffer("x").decided_at.line == line_of(two_kernels, "T.copy(X")
    assert explanation.buffer("total").decided_at.line == line_of(two_kernels, "T.reduce_sum")
    with pytest.raises(tilec.ArgumentError, match="Its buffers are X, sums"):
        explanation.buffer("y")


def test_roles_that_the_program_forms_are_listed_with_their_budgets():
    [facts] = tilec.compile(specialised_gemm(128, 256, 128), target="sm_90a").explain().kernels
    budgets = {(role.first_thread, role.threads): role.registers for role in facts.roles[1:]}
    assert budgets.keys() == {(0, 256), (256, 128)} and budgets[0, 256] > facts.resources.registers > budgets[256, 128]
    assert {op.role for op in facts.operations if op.kind == "gemm"} == {"threads 0 to 255"}


def test_json_holds_every_kernel_and_the_callers_of_a_macro():
    explanation = tilec.compile(two_kernels(), target="sm_80", pass_configs={"tl.enable_fast_math": True}).explain()
    data = json.loads(explanation.to_json())
    assert data.keys() == {"version", "name", "loc", "target", "options", "kernels", "remarks", "speed"}
    assert (data["version"], data["options"]) == (1, {"fast_math": True})
    assert [(each["threads"], each["grid"][0]) for each in data["kernels"]] == [
        (128, "(rows + 7) // 8"),
        (32, "(rows + 31) // 32"),
    ]
    [loop] = [op["loc"] for op in data["kernels"][0]["operations"] if op["loc"]["caller"]]
    assert (loop["line"], loop["caller"]["line"]) == (line_of(square, "T.Parallel"), line_of(two_kernels, "square(x)"))


def test_a_switched_off_decision_is_listed_with_its_reason():
    kernel = tilec.compile(gemm(4096, 4096, 512), target="sm_90a", pass_configs={"tilec.persistent": False})
    assert re.search(r"declined +persistent +it is switched off", str(kernel.explain()))


def test_without_nvcc_all_but_the_build_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_NVCC", str(tmp_path / "absent"))
    explanation = tilec.compile(strided(2), target="sm_80").explain()
    assert explanation.kernels[0].resources is None and "2-way" in str(explanation) and "need nvcc" in str(explanation)
    assert "2-way" in explanation.to_html() and explanation.speed.ms > 0 and not explanation.speed.kernels[0].loops


@pytest.mark.parametrize("target", TARGETS)
def test_the_ir_is_shown_as_each_pass_left_it(target):
    kernel = compiled(target)
    texts = {name: kernel.get_stage(name) for name in kernel.passes}
    assert "GemmPlan" not in texts[kernel.passes[0]] and "GemmPlan" in texts["select_gemms"]
    assert "swizzle" not in texts["choose_layouts"] and "swizzle" in texts["choose_swizzles"]
    assert kernel.get_stage("scheduled") == texts[kernel.passes[-1]]
    assert kernel.get_stage("scheduled").count("with Role(") == {"sm_80": 0, "sm_90a": 2, "sm_100a": 3}[target]
    assert kernel._replay.compiled.source == kernel._variants.hopeful.source  # watching changes nothing
    with pytest.raises(tilec.ArgumentError, match="Did you mean fold_clears"):
        kernel.get_stage("fold_clear")


def tooltips(drawn):
    return [title.text for title in ElementTree.fromstring(drawn._repr_svg_()).findall(".//{*}title")]


def test_layouts_draw_themselves():
    tips = tooltips(make_full_bank_swizzled_layout(np.empty((8, 32), "float32")))
    assert "row 3, columns 4 to 7: byte 416, banks 8 to 11" in tips  # chunk 1 XOR row 3 is chunk 2
    padded = T.Layout((4, 32), lambda i, j: i * 33 + j).draw("float32")
    assert "row 1, columns 0 to 3: byte 132, banks 1 to 4" in tooltips(padded)
    assert "row 2, columns 6 to 7: thread 11, registers 0 to 1" in tooltips(make_gemm_fragment_8x8())
    # The accumulator of an MMA: a warp's second eight rows are the next two registers of the same lanes.
    assert "row 9, columns 2 to 3: thread 5, registers 2 to 3" in tooltips(compiled("sm_90a").explain().buffer("acc"))
    assert "row 5, columns 8 to 15: lane 5, cells 8 to 15" in tooltips(compiled("sm_100a").explain().buffer("acc_tmem"))


@pytest.mark.parametrize(("target", "opcodes"), [("sm_80", ("HMMA", "LDGSTS")), ("sm_90a", ("HGMMA", "UTMALDG"))])
def test_the_machine_code_names_the_python_lines_for_a_profiler(target, opcodes, tmp_path):
    try:
        nvdisasm = tools.find("nvdisasm")
    except tilec.ToolchainError:
        pytest.skip("needs nvdisasm, from the `sass` extra")
    binary = compiled(target)._variants.hopeful_build.binary
    (tmp_path / "k.cubin").write_bytes(cubin_with_paths(binary.cubin, binary.paths))  # as the driver gets it
    listing = subprocess.check_output(
        [nvdisasm, "--print-line-info-inline", "--print-code", tmp_path / "k.cubin"], text=True
    )
    lines, place = {opcode: set() for opcode in opcodes}, None
    for text in listing.splitlines():
        if match := re.search(r'//## File "([^"]*)", line (\d+)$', text):  # the outermost frame
            place = match[1], int(match[2])
        for opcode in opcodes:
            lines[opcode] |= {place} if f" {opcode}." in text else set()
    expected = [["T.gemm("], ["T.copy(A[", "T.copy(B[col"]]
    file = gemm.__code__.co_filename
    found = [each - {(file, line_of(gemm, "T.Pipelined("))} for each in lines.values()]  # ptxas may merge into the loop
    assert found == [{(file, line_of(gemm, x)) for x in each} for each in expected]
