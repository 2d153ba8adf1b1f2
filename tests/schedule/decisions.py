"""What the schedule's tests share."""

import dataclasses

import numpy as np

from tests.checking import wide
from tilec.compiler import compile_program
from tilec.hardware.targets import TARGETS
from tilec.options import Options

BF16 = "bfloat16"
DECISIONS = [field.name for field in dataclasses.fields(Options) if field.type == "bool | None"]


def planned(program, **options):
    """The program compiled for Hopper, as far as its source."""
    return compile_program(program.program, TARGETS["sm_90a"], Options(**options))


def applied(compiled):
    return {remark.topic for remark in compiled.remarks if remark.verdict == "applied"}


def attend(q, k, v, causal=True, window=np.inf):
    distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    score = np.einsum("nqhd,nkhd->nhqk", wide(q), wide(k)) / np.sqrt(q.shape[-1])
    weight = np.exp(score) * ((distance >= 0) & (distance < window) if causal else 1)
    return np.einsum("nhqk,nkhd->nqhd", weight / weight.sum(axis=-1, keepdims=True), wide(v))
