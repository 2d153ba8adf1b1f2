"""Turns a user's Python function, such as an epilogue or a score_mod, into text and the tensors that it reads.

The function is called with `Term`s, which note what is done to them. The text can pass through a torch custom op, and
tells two functions apart by what they compute. All this is plain Python, so torch.compile traces through it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilec.ops import stand_ins
from tilec.ops.elementwise import FUNCTIONS
from tilec.ops.terms import Recorder
from tilec.runtime.dynamo import skip_frames


def record(
    function: Callable[..., Any] | None, values: int, indices: int, tensors: list[torch.Tensor],
    device: torch.device | None = None,
) -> str:  # fmt: skip
    """What `function` computes of so many float32 values and then int64 indices, as text; empty for None.

    The result is float32, or bool if there is no value. The tensors that it reads are added to `tensors`.

    >>> record(lambda x, i: x + i, 1, 1, [])
    'argument float32 0; argument int64 1; cast float32 1; add float32 0 2; return float32 3'
    """
    if function is None:
        return ""
    recorder = Recorder(FUNCTIONS, tensors, device)
    types = [torch.float32] * values + [torch.int64] * indices
    arguments = [recorder.add("argument", dtype, [number]) for number, dtype in enumerate(types)]
    for index in arguments[values:]:
        index.is_index = True
    result = stand_ins.call(function, arguments) if torch.compiler.is_dynamo_compiling() else function(*arguments)
    dtype = torch.float32 if values else torch.bool
    recorder.step("return", dtype, [recorder.cast(result, dtype)])
    return "; ".join(recorder.steps)


# torch.compile traces it whole, as a part of its caller, or not at all: a graph break must not part a recording.
skip_frames(record)
