"""How near the autotuner's short search comes to the exhaustive one, and that it survives bad candidates.

For each shape, one search times 16 candidates and another all of them. Their winners are then checked against float32
and raced by the method of method.py. A figure is the exhaustive winner's time divided by the short search's winner's.
None of these shapes is among those that fit_model.py fits the cost model on.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import method
from attention import Attention
from gemm import Gemm

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tilec.autotuner.report import in_words
from tilec.autotuner.space import parameters_of
from tilec.autotuner.workers import gpu_to_oneself

GEMM_SHAPES = [
    (512, 3072, 768), (1536, 1536, 6144), (2560, 6912, 2560), (48, 12288, 5120), (6144, 4608, 1152),
    (320, 5120, 13824), (5000, 3584, 3584), (768, 28672, 8192), (12288, 1280, 5120), (200, 2304, 2048),
]  # fmt: skip
ATTENTION_SHAPES = [  # batch, heads, seq, dim, causal
    (2, 12, 1536, 128, True), (6, 12, 1370, 64, False), (1, 28, 6144, 128, True), (24, 8, 640, 128, True),
    (1, 8, 12288, 128, True), (3, 40, 2500, 128, True), (2, 24, 4608, 64, False), (48, 16, 384, 64, False),
    (1, 10, 9216, 64, False), (1, 20, 1500, 64, False),
]  # fmt: skip
SHAPES = {"gemm": GEMM_SHAPES, "attention": ATTENTION_SHAPES}

GEMM_SPACE = {
    "block_M": [32, 64, 128, 192, 256], "block_N": [64, 96, 128, 160, 192, 256], "block_K": [64, 128],
    "stages": [3, 4, 6], "threads": [128, 256, 384], "multicast": [False, True],
}  # fmt: skip
ATTENTION_SPACE = {
    "block_M": [64, 128, 192], "block_N": [32, 48, 64, 80, 96, 112, 128, 160], "stages": [1, 2, 3],
    "threads": [128, 256, 384], "rotate": [False, None], "persistent": [False, None],
}  # fmt: skip


def gemm_is_sensible(block_M, block_N, threads):
    """Whole warpgroups along M, whose accumulators fit their registers."""
    rows = block_M // (threads // 128)
    return (rows in (64, 128) or (block_M, threads) == (32, 128)) and rows * block_N <= (128 * 160, 64 * 224)[
        threads > 256
    ]


def attention_is_sensible(block_M, threads):
    return threads == 2 * block_M


def tunable(kind, shape, is_dynamic):
    """The tuned factory, its arguments, and the values of its dynamic sizes."""
    if kind == "gemm":
        function, names = tilec.autotune(configs=GEMM_SPACE, where=gemm_is_sensible)(tilec.jit(gemm)), "mnk"
    else:
        fast = tilec.jit(attention, pass_configs={"tl.enable_fast_math": True})
        function, names = tilec.autotune(configs=ATTENTION_SPACE, where=attention_is_sensible)(fast), "bhs"
    if not is_dynamic:
        return function, shape, {}
    return function, (*map(T.dynamic, names), *shape[3:]), dict(zip(names, shape, strict=False))


def both_searches(kind, shape, save):
    """The short search's report and the exhaustive one's, as JSON."""
    warnings.simplefilter("ignore", tilec.PerformanceWarning)
    for record in map(json.loads, save.read_text().splitlines() if save and save.exists() else ()):
        if tuple(record["shape"]) == shape:
            return record["short"], record["exhaustive"]
    function, args, sizes = tunable(kind, shape, is_dynamic=kind == "attention")  # which then shares its builds
    settings = {"sizes": sizes, "fresh": True, "progress": "bar"}
    short, whole = (function.with_settings(**settings, exhaustive=x)(*args).tuning.as_json() for x in (False, True))
    print(f"{shape}: searched in {short['seconds']:.1f} s and {whole['seconds']:.1f} s", flush=True)
    if save:
        with save.open("a") as file:
            file.write(json.dumps({"shape": shape, "short": short, "exhaustive": whole}) + "\n")
    return short, whole


def race(kind, shape, configs):
    function, args, _ = tunable(kind, shape, is_dynamic=kind == "attention")
    short, exhaustive = (
        function.jit_function.with_options(pass_configs=config["pass_configs"])(*args, **parameters_of(config))
        for config in configs
    )
    problem = (Gemm if kind == "gemm" else Attention)(*shape)
    problem.rival = exhaustive
    with gpu_to_oneself(0):
        contest = method.Contest(problem)
        for kernel in (short, exhaustive):
            if not (error := contest.error(kernel)) < problem.tolerance:
                sys.exit(f"a winner for {problem.name} is WRONG: error {error:.3g}")
        if configs[0] == configs[1]:
            return 1.0
        contest.calibrate()
        return contest.race({"short": short})[1]["short"]


def compare(kinds, args):
    first, *rest = ([(kind, SHAPES[kind][number]) for kind in kinds] for number in range(10))
    reports = {task: both_searches(*task, args.save) for task in first}  # alone, for the wall time
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {task: pool.submit(both_searches, *task, args.save) for tasks in rest for task in tasks}
        reports |= {task: future.result() for task, future in futures.items()}
    for kind in kinds:
        ratios = []
        for shape in SHAPES[kind]:
            short, whole = (report["candidates"] for report in reports[kind, shape])
            ratios.append(race(kind, shape, [short[0]["config"], whole[0]["config"]]))
            tried = [sum(each["status"] in ("timed", "failed") for each in x) for x in (short, whole)]
            failed = sum(each["status"] == "failed" for each in whole)
            print(f"{shape!s:<28}{tried[0]} of {tried[1]} ({failed} failed)  {ratios[-1]:.3f}", end="  ")
            print(f"{short[0]['ms'] * 1e3:7.1f} us  {in_words(short[0]['config'])}", flush=True)
        print(f"{kind}: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}\n", flush=True)


WILD_STORE = "__device__ void wild_store() { *(volatile int*)16 = 1; }"


def scale(n, block=1024, flaw=None):
    @T.prim_func
    def scale_kernel(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=128, prelude=WILD_STORE) as at:
            if flaw == "hangs":
                for _ in T.serial(100_000_000):  # minutes, for a value that never comes
                    if T.atomic_load(A[0]) > 1e30:
                        break
            if flaw == "faults":
                T.call_extern("void", "wild_store")
            for i in T.Parallel(block):
                B[at * block + i] = A[at * block + i] * (3 if flaw == "wrong" else 2)

    return scale_kernel


def survive():
    import torch

    configs = [
        {"block": 512},
        {"flaw": "hangs"},
        {"block": 1024},
        {"flaw": "faults"},
        {"flaw": "wrong"},
        {"block": 4096},
    ]
    kernel = tilec.autotune(configs=configs, timeout=3, fresh=True, progress="bar")(tilec.jit(scale, out_idx=-1))(
        1 << 24
    )
    print(kernel.tuning, flush=True)
    a = torch.randn(1 << 24, device="cuda")
    if sum(each.status == "failed" for each in kernel.tuning.candidates) != 3 or not torch.equal(kernel(a), 2 * a):
        sys.exit("the search did not survive its bad candidates")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["gemm", "attention", "survive"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--jobs", type=int, default=1, help="shapes that are searched side by side; trials take turns")
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FILE",
        help="keeps every timing as lines of JSON; a shape that it holds is not searched again",
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore", tilec.PerformanceWarning)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TILEC_CACHE_DIR"] = empty
        if kinds := [kind for kind in SHAPES if kind in args.only]:
            compare(kinds, args)
        if "survive" in args.only:
            survive()


if __name__ == "__main__":
    main()
