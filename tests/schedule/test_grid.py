"""The launch of a persistent kernel: its cap, its counter, and what it keeps from tile to tile."""

import dataclasses
import math
import re

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.checking import Draw, Out, agree
from tests.schedule.decisions import BF16, applied, attend, planned
from tilec.hardware.targets import TARGETS
from tilec.ir.expr import as_expr, as_int
from tilec.ir.launch import RESIDENT_BLOCKS
from tilec.options import Facts, Options
from tilec.ranking import ranked_candidates

ROOM = 264  # blocks that the card holds at once


def launched_blocks(compiled):
    (launch,) = compiled.launches
    return math.prod(as_int(extent.substitute({RESIDENT_BLOCKS: as_expr(ROOM)})) for extent in launch.grid)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"max_sms": None}, 256),
        ({"max_sms": 1}, 1),
        ({"max_sms": 100}, 94),  # the fewest that take 1024 tiles in 11 rounds
        ({"max_sms": 100, "tile_counter": True}, 100),
        ({"max_sms": 7, "multicast": True}, 6),
        ({"max_sms": 64, "warp_specialize": False}, 64),
    ],
)
def test_max_sms_caps_the_grid(options, blocks):
    assert launched_blocks(planned(gemm(4096, 4096, 256), **{"multicast": False} | options)) == blocks


def test_a_cap_that_cannot_be_kept_is_reported():
    compiled = planned(gemm(4096, 4096, 256), max_sms=8, persistent=False)
    assert launched_blocks(compiled) == 1024
    assert ("max_sms", "slow") in {(remark.topic, remark.verdict) for remark in compiled.remarks}


def test_a_grid_of_two_scalars_that_may_be_negative_can_persist(run):
    @T.prim_func
    def number(Numbers: T.Tensor((3, 5), "int32"), rows: T.int32, columns: T.int32):
        with T.Kernel(rows, columns, threads=32) as (i, j):
            Numbers[i, j] = i * 5 + j

    kernel = tilec.compile(number, target="sm_90a", max_sms=2)
    assert "persistent" in applied(kernel)
    agree(run, kernel, Out(np.arange(15).reshape(3, 5), "int32"), 3, 5)
    agree(run, kernel, Out(np.full((3, 5), 7), "int32", initial=7), -3, -5)


def test_the_ranking_gives_up_the_cheapest_thing_that_frees_enough():
    program = attention(8, 16, 1024, 128, causal=True, block_M=128, threads=256).program

    def ranked(spill_bytes):
        found = ranked_candidates(program, TARGETS["sm_90a"], Options(), Facts(), spill_bytes)
        return [next(k for k, v in dataclasses.asdict(x).items() if v != getattr(Options(), k)) for x in found]

    few, many, serialised = ranked(8), ranked(400), ranked(0)
    assert few[0] == many[0] == "lean_producer"
    assert few.index("reread_lane") < few.index("persistent")
    assert many[1] == "hold_operands" and serialised[1] == "rotate"


@pytest.mark.parametrize("tile_counter", [False, True])
def test_a_reread_lane_is_the_only_one_in_the_loop_over_tiles(tile_counter):
    options = {"reread_lane": True, "tile_counter": tile_counter, "multicast": False, "defer_stores": False}
    source = planned(gemm(4096, 4096, 256), **options).source
    loop = source[source.index("= thread_index_again()") : source.index("// the producer")]
    assert {*re.findall(r"\b\w*lane\b", loop)} == {"tile_lane"}


@pytest.mark.gpu
def test_drawn_tiles_are_right_under_graph_replay_and_on_two_streams():
    torch = pytest.importorskip("torch")
    kernel = tilec.compile(attention(2, 8, 1000, 64, causal=True), max_sms=8)  # leaves room to run side by side
    if "tile_counter" not in applied(kernel):
        pytest.skip("this card has no producer warp to draw tiles")
    arrays = Draw().normal(3, 2, 1000, 8, 64, dtype=BF16)
    inputs = torch.from_numpy(arrays.astype("float32")).cuda().bfloat16()
    expected = torch.from_numpy(attend(*arrays)).cuda()
    outputs = torch.empty((4, *expected.shape), dtype=torch.bfloat16, device="cuda")
    kernel(*inputs, outputs[0])
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, out in zip(graphs, outputs, strict=False):
        with torch.cuda.graph(graph):
            kernel(*inputs, out)
    streams = [torch.cuda.Stream() for _ in range(2)]
    for _ in range(5):
        outputs.fill_(math.nan)
        torch.cuda.synchronize()
        for stream, graph, out in zip(streams, graphs, outputs[2:], strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)  # so that both streams are full before either starts
                graph.replay()
                kernel(*inputs, out)
        torch.cuda.synchronize()
        for out in outputs:
            torch.testing.assert_close(out.double(), expected, rtol=0.02, atol=0.02)
