"""What the emitters of wgmma and tcgen05 share: operands that a descriptor finds in shared memory."""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tilec.frontend import asynchronous
from tilec.frontend.annotate import symbolic
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here
from tilec.hardware.mma import WGMMA_K_BYTES, WGMMA_SWIZZLE_CODES, descriptor_offsets
from tilec.intrinsics.mma import TensorCoreIntrinEmitter
from tilec.intrinsics.operands import matrix
from tilec.ir.buffer import Buffer, Region
from tilec.ir.explicit import Reader
from tilec.ir.expr import Expr, Load
from tilec.layout import Layout
from tilec.layout.shared import CHUNK, SharedLayout


class SwizzleMode(enum.IntEnum):
    """The codes of a matrix descriptor."""

    NONE = 0
    SWIZZLE_128B = 1
    SWIZZLE_64B = 2
    SWIZZLE_32B = 3

    @property
    def span(self) -> int:
        """The bytes in one row of a panel."""
        return next(panel for panel, code in WGMMA_SWIZZLE_CODES.items() if code == self)


@dataclass(frozen=True, slots=True)
class DescriptorParams:
    """The fields of an operand's descriptor. Offsets are in units of 16 bytes.

    A swizzled K-major descriptor does not say how far apart its panels are. That is `panel_offset`, by default what
    the emitter's own tile has.
    """

    swizzle_mode: SwizzleMode
    leading_byte_offset: int
    stride_byte_offset: int
    is_k_major: bool
    panel_offset: int | None = None


class DescriptorEmitter(TensorCoreIntrinEmitter, abc.ABC):
    _reader: ClassVar[Reader]
    a_shared_layout: Layout | None = None
    b_shared_layout: Layout | None = None

    @abc.abstractmethod
    def _widths(self, name: str) -> tuple[int, int]:
        """How much of M or N an instruction reads of operand `name`, and how much its tile has."""

    @abc.abstractmethod
    def _check_major(self, name: str, is_k_major: bool) -> None:
        """Refuses an orientation of operand `name` that the instruction cannot read."""

    def _depth(self, usual: int) -> int:
        return usual

    def _assign_a_shared_layout(self, layout: Layout) -> Self:
        """Records the layout of A's tile. Without one, the tile's annotation counts, or else the widest swizzle."""
        self.a_shared_layout = layout
        return self

    def _assign_b_shared_layout(self, layout: Layout) -> Self:
        self.b_shared_layout = layout
        return self

    def _descriptor(self, name: str, operand: Any) -> tuple[Any, DescriptorParams]:
        tile, descriptor = self._tile(name, operand), asynchronous.new_descriptor("uint64", self._reader)
        current().christen(descriptor.source, f"{tile.buffer.name}_descriptor")
        self._point(name, descriptor, tile, params := self._params(name, tile.buffer))
        return descriptor, params

    def _tile(self, name: str, operand: Any) -> Region:
        shape, dtype = (self._widths(name)[1], self.chunk), self.a_dtype if name == "A" else self.b_dtype
        self._check_major(name, self._is_k_major(name))
        tile = matrix(operand, (0, 0), shape if self._is_k_major(name) else shape[::-1], f"the tile of {name}")
        buffer = tile.buffer
        if buffer.scope != "shared" or buffer.base is not None or buffer.dtype.storage is not dtype.storage:
            raise error(f"a descriptor of {name} needs a shared tile of {dtype} that is no view, unlike `{buffer}`")
        return tile

    def _params(self, name: str, tile: Buffer) -> DescriptorParams:
        given, layouts = self.a_shared_layout if name == "A" else self.b_shared_layout, current().kernel().layouts
        size, k_major = tile.dtype.bytes, self._is_k_major(name)
        if given is not None:
            panel = given.as_shared(given.get_input_shape(), size, symbolic).panel
        elif isinstance(annotated := layouts.get(tile, (None,))[0], SharedLayout):
            panel = annotated.panel
        else:
            candidates = (layout.panel for layout in SharedLayout.candidates(tile.extents, size) if layout.panel)
            panel = next((panel for panel in candidates if k_major or self._fits_panels(name, panel, 0)), None)
        if panel is None:
            raise error(
                f"no matrix descriptor can address `{tile}` in its layout",
                "Give it rows in multiples of 8, and a layout from tilec.layout.make_wgmma_swizzled_layout.",
            )
        layouts.setdefault(tile, (SharedLayout(tile.extents, size, panel), here()))
        rows, columns = tile.extents[-2:]
        leading, stride = descriptor_offsets(rows, panel, k_major)
        if not k_major and CHUNK < panel == columns * size:
            leading = 0  # there is no second panel
        mode = SwizzleMode(WGMMA_SWIZZLE_CODES[panel])
        return DescriptorParams(mode, leading // CHUNK, stride // CHUNK, k_major, rows * panel // CHUNK)

    def _fits_panels(self, name: str, panel: int, corner: int) -> bool:
        """Whether each instruction on an MN-major tile starts at the edge of a panel, or stays within one."""
        size = self.a_dtype.bytes
        width, total = self._widths(name)
        at_edges = corner % panel == 0 and (width == total or width * size % panel == 0)
        return at_edges or (panel % (width * size) == 0 and corner % (width * size) == 0)

    def _point(self, name: str, descriptor: Any, tile: Region, params: DescriptorParams) -> None:
        panel, corner = SwizzleMode(params.swizzle_mode).span, tile.start[-1] * tile.buffer.dtype.bytes
        if params.is_k_major:
            fits = corner.multiple % min(panel, WGMMA_K_BYTES) == 0
        else:
            fits = self._fits_panels(name, panel, corner.multiple)
        if not fits:
            raise error(
                f"an instruction on `{tile!r}` could run over the edge of one of its {panel}-byte panels",
                "Start the slice at a multiple of the instruction's width, or give the tile a narrower swizzle.",
            )
        current().kernel().layouts.setdefault(
            tile.buffer, (SharedLayout(tile.buffer.extents, tile.buffer.dtype.bytes, panel), here())
        )
        asynchronous.set_descriptor(
            asynchronous.as_descriptor(descriptor, self._reader),
            tile,
            panel,
            params.leading_byte_offset,
            params.stride_byte_offset,
            False,
        )

    def _moved(self, name: str, value: Any, params: DescriptorParams, across: Expr, step: Expr) -> tuple[Load, Expr]:
        """A descriptor, and the bytes from its corner to row or column `across` of K step `step`."""
        self._check_major(name, params.is_k_major)
        descriptor, panel = asynchronous.as_descriptor(value, self._reader), SwizzleMode(params.swizzle_mode).span
        leading, stride = params.leading_byte_offset * CHUNK, params.stride_byte_offset * CHUNK
        if params.is_k_major:
            _, rows = self._widths(name)
            between = rows * panel if params.panel_offset is None else params.panel_offset * CHUNK
            groups, along, steps = across // 8, step * WGMMA_K_BYTES, (stride, leading if panel == CHUNK else between)
        else:
            groups, along = step * (self.micro_size_k // 8), across * self.a_dtype.bytes
            steps = (leading, stride) if panel == CHUNK else (stride, leading)
        if (skew := descriptor.skew) is None:
            raise error(
                f"the descriptor `{descriptor}` is used before it is set",
                f"See init_{self._reader}_{name.lower()}_desc.",
            )
        along += skew
        return Load(descriptor.source), groups * steps[0] + along // panel * steps[1] + along % panel - skew
