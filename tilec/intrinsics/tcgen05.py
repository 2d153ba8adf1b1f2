"""The tcgen05 emitter, which can be imported and is refused when it is used."""

from __future__ import annotations

from typing import Any

from tilec.frontend.diagnostics import error


class TCGEN05TensorCoreIntrinEmitter:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise error(
            "TCGEN05TensorCoreIntrinEmitter is not supported in this version",
            "T.gemm and TensorCoreIntrinEmitter build for Blackwell, with mma.sync.",
        )
