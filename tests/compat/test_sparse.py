"""GEMMs with structured sparsity."""

import dataclasses

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, agree, as_type, product, refused, wide
from tests.conftest import card_runs
from tests.schedule.decisions import planned

PAIRS = np.array([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)])


@dataclasses.dataclass
class Case:
    target: str
    dtype: str
    metadata: str = "int16"
    block: tuple[int, int, int] = (64, 64, 64)
    transposed: str = "B"
    a_in_registers: bool = False
    threads: int = 128
    steps: int = 3
    missing_rows: int = 0  # of the tensors, so that the tile's last rows have zeros for metadata

    def __str__(self):
        return "-".join(str(value).replace(" ", "") for value in dataclasses.astuple(self))

    @property
    def group(self):
        return 2 if self.dtype == "float32" else 4

    @property
    def sums(self):
        return "int32" if "int" in self.dtype else "float32"

    def oriented(self, name, pair):
        return pair[::-1] if name in self.transposed else pair

    def program(self):
        (m, n, k), steps, dtype, metadata, oriented = self.block, self.steps, self.dtype, self.metadata, self.oriented
        words = k // self.group * 4 // T.dtype(metadata).bits
        rows = m - self.missing_rows

        @T.prim_func
        def main(
            A: T.Tensor(oriented("A", (rows, k // 2 * steps)), dtype),
            E: T.Tensor(oriented("E", (rows, words * steps)), metadata),
            B: T.Tensor(oriented("B", (k * steps, n)), dtype),
            C: T.Tensor((rows, n), self.sums),
        ):
            with T.Kernel(1, threads=self.threads):
                a = (T.alloc_fragment if self.a_in_registers else T.alloc_shared)(oriented("A", (m, k // 2)), dtype)
                e, b = T.alloc_shared(oriented("E", (m, words)), metadata), T.alloc_shared(oriented("B", (k, n)), dtype)
                c = T.alloc_fragment((m, n), self.sums)
                T.clear(c)
                for step in T.Pipelined(steps, num_stages=2):
                    T.copy(A[oriented("A", (0, step * (k // 2)))], a)
                    T.copy(E[oriented("E", (0, step * words))], e)
                    T.copy(B[oriented("B", (step * k, 0))], b)
                    T.gemm_sp(a, e, b, c, *(name in self.transposed for name in "AEB"))
                T.copy(c, C[0, 0])

        return main

    def arguments(self, choices):
        """For one choice of the kept positions in each group of each row. The last is the expected result."""
        (_, n, k), (m, groups) = self.block, choices.shape
        positions = PAIRS[choices] if self.group == 4 else choices[..., None] % 2
        nibbles = positions[..., 0] + 4 * positions[..., 1] if self.group == 4 else 4 + 10 * positions[..., 0]
        packed = Draw(1).integers(m, k // 2 * self.steps, dtype=self.dtype)
        b = Draw(2).integers(k * self.steps, n, dtype=self.dtype)
        dense = np.zeros((m, groups, self.group))
        np.put_along_axis(dense, positions, wide(packed).reshape(positions.shape), axis=2)
        e = as_type(nibbles[:, ::2] + 16 * nibbles[:, 1::2], "uint8").view(self.metadata)
        stored = [
            np.ascontiguousarray(x.T if name in self.transposed else x)
            for name, x in zip("AEB", (packed, e, b), strict=True)
        ]
        return *stored, Out(product(dense.reshape(m, -1), b), self.sums)


def swept(*args, **settings):
    return pytest.param(Case(*args, **settings), marks=pytest.mark.sweep)


@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
@pytest.mark.parametrize(
    "case",
    [
        Case("sm_80", "float16", block=(32, 40, 64), transposed=""),
        Case("sm_80", "int8", "int8", (48, 16, 128)),
        Case("sm_90a", "bfloat16", block=(128, 32, 128), transposed=""),
        Case("sm_90a", "float32", "int32", a_in_registers=True),
        Case("sm_90a", "float8_e4m3fn", "int32", (64, 32, 128)),
        Case("sm_80", "float16", block=(24, 16, 16), transposed="AE"),
        swept("sm_80", "float32", transposed="AEB"),
        swept("sm_80", "bfloat16", "uint32", a_in_registers=True),
        swept("sm_80", "float8_e5m2", block=(32, 32, 32)),
        swept("sm_89", "float8_e4m3fn", "int32"),
        swept("sm_80", "float32", block=(8, 16, 8)),
        swept("sm_90a", "float16", block=(64, 64, 32)),
        swept("sm_90a", "float16", "int8", (128, 128, 64), "AE", threads=256),
        swept("sm_90a", "float16", block=(64, 24, 96), a_in_registers=True),
        swept("sm_90a", "int8", "int32", (64, 256, 128), threads=256),
        swept("sm_90a", "float16", missing_rows=21),
        swept("sm_80", "int8", missing_rows=21),
        swept("sm_100a", "bfloat16", block=(128, 64, 64)),
        swept("sm_120a", "int8"),
    ],
    ids=str,
)
def test_sparse_product(run, case):
    """Each trial asks more of the metadata, so that the first to fail says which part of the layout is wrong."""
    (m, _, k), kernel = case.block, tilec.compile(case.program(), target=case.target)
    choices = Draw().rng.integers(0, 6, (m - case.missing_rows, k // case.group * case.steps))
    trials = {
        "no metadata layout could cause this; suspect A, B or the order of the bits in a group": choices * 0 + 1,
        "the metadata's ROWS reach the wrong lanes or halves of a word": choices * 0 + choices[:, :1],
        "the metadata's GROUPS ALONG K reach the wrong lanes or bits": choices * 0 + choices[:1],
        "the metadata's rows and groups are each right alone; suspect a race on its registers": choices,
    }
    for diagnosis, chosen in list(trials.items())[:: 1 if card_runs(kernel.target) else len(trials) - 1]:
        try:
            agree(run, kernel, *case.arguments(chosen))
        except AssertionError as failure:
            pytest.fail(f"{diagnosis}\n{failure}")
    remarks = " ".join(remark.message for remark in kernel.remarks)
    expected = "spread out" if m % 16 else "sparse wgmma" if case.target == "sm_90a" else "sparse mma.sync"
    assert expected in remarks and not any(remark.topic == "ptxas" for remark in kernel.remarks)


def test_the_operands_of_a_sparse_product_come_by_tma():
    source = planned(Case("sm_90a", "float16", block=(128, 128, 128), threads=256, steps=32).program()).source
    assert "wgmma.mma_async.sp.sync.aligned.m64n128k32" in source and "cp.async.bulk.tensor" in source


@pytest.mark.parametrize(
    ("shape", "dtype", "phrase"), [((64, 2), "int16", r"needs \[64, 4\]"), ((64, 4), "float16", "integers")]
)
def test_metadata_is_checked(shape, dtype, phrase):
    with refused("T.gemm_sp", phrase):

        @T.prim_func
        def main():
            with T.Kernel(1):
                a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 64), "float16")
                T.gemm_sp(a, T.alloc_shared(shape, dtype), b, T.alloc_fragment((64, 64), "float32"))
