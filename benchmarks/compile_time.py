"""Import time and cold compile time of examples/gemm.py for sm_90a, against TileLang's. It needs no GPU.

Each run is a fresh process with an empty cache. The import is that of the package and its language. The compile runs
from tracing the program to having its cubin, and includes whatever is imported on the way.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GEMM = (4096, 4096, 4096, 128, 256, 64, 3, 256)


def clocks():
    """Wall-clock seconds, and CPU seconds with those of child processes."""
    usages = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)


def compile_with_tilec(program):
    import tilec

    tilec.compile(program, target="sm_90a").get_ptx()


def compile_with_tilelang(program):
    """Its lowering, then its own nvcc build. That leaves out the host wrapper, which needs a GPU's driver."""
    import tilelang

    with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
        tilelang.lower(program, target=target, enable_device_compile=True)


def measure(package, folder):
    """Runs in the fresh process."""
    sys.path[:0] = [folder, str(ROOT)]
    start = clocks()
    __import__(f"{package}.language")
    imported = clocks()
    program = __import__("program").gemm(*GEMM)
    {"tilec": compile_with_tilec, "tilelang": compile_with_tilelang}[package](program)
    spans = {"import": (start, imported), "cold compile": (imported, clocks())}
    print(json.dumps({name: [b - a for a, b in zip(*span, strict=True)] for name, span in spans.items()}))


def run_once(package, python):
    with tempfile.TemporaryDirectory() as folder:
        text = (ROOT / "examples/gemm.py").read_text()
        Path(folder, "program.py").write_text(text.replace("tilec", package))
        caches = {"TILEC_CACHE_DIR": f"{folder}/cache", "TILELANG_CACHE_DIR": f"{folder}/cache"}
        command = [python, __file__, "--measure", package, folder]
        done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_growth(copies=10):
    """The CPU time and the peak memory from program to CUDA source, for attention and for its body many times over."""
    import runpy
    import tracemalloc

    sys.path.insert(0, str(ROOT))
    from tilec.compiler import compile_program
    from tilec.hardware.targets import DEFAULT_TARGET

    text = (ROOT / "examples/attention.py").read_text()
    start, end = text.index("            T.copy(Q["), text.index("\n    return")
    for count in (1, copies):
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            print(text[:start] + text[start:end] * count + text[end:], file=file, flush=True)
            attention, seconds = runpy.run_path(file.name)["attention"], []
            for is_traced in (False, False, False, True):
                if is_traced:
                    tracemalloc.start()
                began = time.process_time()
                compile_program(attention(4, 16, 4096, 128, True).program, DEFAULT_TARGET)
                seconds.append(time.process_time() - began)
        peak = tracemalloc.get_traced_memory()[1]
        print(f"{count:>3} x attention: {statistics.median(seconds[:3]):.2f} s, {peak / 1e6:.1f} MB")
        tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilelang-python", metavar="PATH", help="an interpreter that has TileLang installed")
    parser.add_argument("--runs", type=int, default=5, help="the figures are medians of this many")
    parser.add_argument("--growth", action="store_true", help="instead, compare attention with ten times as much")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.growth:
        return print_growth()
    if args.measure:
        return measure(*args.measure)
    pythons = {"tilec": sys.executable} | ({"tilelang": args.tilelang_python} if args.tilelang_python else {})
    runs = [{package: run_once(package, python) for package, python in pythons.items()} for _ in range(args.runs)]
    print(f"{'seconds':<22}" + "".join(f"{name:>10}" for name in [*pythons, "ratio"][: 2 * len(pythons) - 1]))
    for stage in ("import", "cold compile"):
        for clock, kind in enumerate(("wall", "CPU")):
            medians = [statistics.median(run[package][stage][clock] for run in runs) for package in pythons]
            ratios = [medians[0] / other for other in medians[1:]]
            print(f"{f'{stage}, {kind}':<22}" + "".join(f"{figure:>10.3f}" for figure in medians + ratios))


if __name__ == "__main__":
    main()
