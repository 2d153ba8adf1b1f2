"""What a program may say about how it is compiled: layouts, the order of blocks, and hints."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.dtypes import int64
from tilec.frontend.buffers import Tile, as_buffer
from tilec.frontend.builder import KernelDraft, current
from tilec.frontend.coded import CodedBuffer
from tilec.frontend.diagnostics import choice, error, here, operation, run_program, warn
from tilec.frontend.layouts import pinned
from tilec.frontend.scalar import Scalar, convert, index, static_bool, static_int
from tilec.ir import stmt
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Const, Expr, Load, Var, all_of, as_int, cast, le, lt, select
from tilec.ir.program import BlockOrder
from tilec.layout import Fragment, Layout
from tilec.layout.fragment import FragmentLayout
from tilec.layout.mapping import as_list, row_major
from tilec.layout.tmem import TmemLayout

__all__ = [
    "Fragment", "Layout", "annotate_compile_flags", "annotate_l2_hit_ratio", "annotate_layout",
    "annotate_min_blocks_per_sm", "annotate_pass_configs", "annotate_restrict_buffers", "annotate_safe_value",
    "annotate_weights", "use_swizzle",
]  # fmt: skip


def symbolic(function: Callable[..., Any], indices: Sequence[Any]) -> list[Expr]:
    return run_program(lambda: [index(result) for result in as_list(function(*(Scalar(index(at)) for at in indices)))])


def _by_buffer(mapping: Any, what: str) -> list[tuple[Buffer, Any]]:
    if not isinstance(mapping, Mapping):
        raise error(f"{what} takes a dictionary whose keys are buffers, not {mapping!r}")
    return [(as_buffer(key, f"a key of {what}"), value) for key, value in mapping.items()]


def _shaped(layout: Any, extents: Sequence[Expr], owner: str) -> Fragment:
    """A user's layout for this shape, from which its own may differ by extents of 1."""
    if not isinstance(layout, Fragment):
        raise error(f"the layout of {owner} must be a T.Fragment, not {layout!r}")
    shape, given = [as_int(extent) or 0 for extent in extents], layout.get_input_shape()
    if [n for n in shape if n != 1] != [n for n in given if n != 1]:
        raise error(f"the layout has the shape {given}, but {owner} has {list(extents)}")
    if (used := layout.get_thread_size()) > (threads := current().kernel().threads):
        raise error(f"the fragment layout needs {used} threads, but there are only {threads}")
    return layout if shape == given else layout.reshape(shape)


def fragment_layout(layout: Any, extents: Sequence[Expr], owner: str) -> FragmentLayout | None:
    """The compiler's form of a loop's layout. Where there is none, inference chooses, which changes only speed."""
    found = _shaped(layout, extents, owner).regular()
    if found is None:
        warn(f"the layout of {owner} is not used: it is not a regular pattern")
    return found


def tmem_layout(tile: Buffer, layout: Layout) -> TmemLayout:
    found = pinned(layout.afresh().as_tmem(tile.extents, tile.dtype.bytes, symbolic))
    found.place([Var.counter("i", extent) for extent in tile.extents])  # fails here, at the user's line, if at all
    return found


def _placement(tensor: Buffer, layout: Layout) -> Callable[[tuple[Expr, ...]], Expr]:
    """A layout on a global tensor permutes its memory, and so shows in the results."""
    shape = layout.get_input_shape()
    if [as_int(extent) for extent in tensor.shape] != shape or tensor.strides is not None:
        raise error(f"the layout has the shape {shape}, so `{tensor}` must have it too, static and contiguous")
    physical = layout.get_output_shape()
    if math.prod(physical) > tensor.size:
        raise error(f"the layout takes {math.prod(physical)} elements, but `{tensor}` has only {tensor.size}")
    # An element outside the tensor's shape goes to a second row, which does not exist.
    flat = Buffer(tensor.name, (index(1), index(tensor.size)), tensor.dtype, "global", tensor.loc, base=tensor.root)

    def place(at: tuple[Expr, ...]) -> Expr:
        parts = symbolic(lambda *indices: layout.map_forward_index(indices), at)
        offset = row_major([cast(part, int64) if tensor.size >= 2**31 else part for part in parts], physical)
        inside = all_of(test for i, extent in zip(at, shape, strict=True) for test in (le(0, i), lt(i, extent)))
        return Load(flat, [select(inside, 0, 1), offset])

    place(tuple(Var.counter("i", extent) for extent in shape))  # fails here, at the user's line, if it is going to
    return place


def apply_placements(body: stmt.Block, draft: KernelDraft) -> stmt.Block:
    def element(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer not in draft.placements:
            return expr
        placed = draft.placements[expr.buffer](expr.args)
        if isinstance(placed, Load) and expr.buffer in draft.safe_values:
            draft.safe_values[placed.buffer] = draft.safe_values[expr.buffer]
        return placed

    if not draft.placements:
        return body
    return stmt.transform(body, lambda statement: [statement.map_operands(lambda expr: expr.rewrite(element))])


@operation
def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Fixes the layouts of buffers for the whole kernel. On a global tensor it permutes the memory that is seen."""
    draft = current().kernel("T.annotate_layout")
    for buffer, layout in _by_buffer(layout_map, "T.annotate_layout"):
        if isinstance(buffer, CodedBuffer):
            if buffer.is_packed and buffer.scope == "global":
                raise error(f"`{buffer}` cannot have a layout, since two of its elements share a byte")
            if buffer.is_packed:
                warn(f"the layout of `{buffer}` is not used, since two of its elements share a byte")
                continue
            buffer = buffer.held_in
        if buffer.scope == "local":
            if not isinstance(layout, Layout):
                raise error(f"the layout of `{buffer}` must be a T.Layout or a T.Fragment, not {layout!r}")
            continue  # each thread has all of it, and sees only its own indices
        if buffer.scope != "fragment":
            if callable(layout) and not isinstance(layout, Layout):
                layout = Layout(Tile(buffer).shape, layout)
            if isinstance(layout, Fragment) or not isinstance(layout, Layout):
                raise error(f"the layout of `{buffer}` must be a T.Layout or a function, not {layout!r}")
        if buffer.scope == "global":
            draft.placements[buffer] = _placement(buffer, layout.afresh())
        elif buffer.base is not None:
            warn(f"the layout of `{buffer}` is not used, since it is a view", f"Annotate `{buffer.base}` instead.")
        elif buffer.scope == "tmem":
            draft.layouts[buffer] = tmem_layout(buffer, layout), here()
        elif buffer.scope == "shared":
            shared = pinned(layout.afresh().as_shared(buffer.extents, buffer.dtype.bytes, symbolic))
            draft.layouts[buffer] = shared, here()
        else:
            draft.fragments[buffer] = _shaped(layout, buffer.shape, f"`{buffer}`"), here()


@operation
def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Orders the blocks in panels of `panel_size` rows or columns, for reuse in L2."""
    draft = current().kernel("T.use_swizzle")
    if static_bool(enable, "`enable`"):
        choice("`order`", order, ("row", "column", "col"))
        panel = static_int(panel_size, "panel_size", least=1)
        draft.block_order = BlockOrder(panel, "row" if order == "row" else "column", here())


@operation
def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """Sets what loads outside these tensors give, in place of zero."""
    builder = current()
    for tensor, value in _by_buffer(safe_value_map, "T.annotate_safe_value"):
        if tensor.scope != "global":
            raise error(f"only a global tensor has a safe value, and `{tensor}` is {tensor.scope}")
        safe = convert(value, tensor.dtype)
        if not isinstance(safe, Const) and not builder.is_known_at_launch(safe):
            raise error(f"a safe value must be a constant or depend on scalar parameters only, unlike `{value!r}`")
        builder.kernel("T.annotate_safe_value").safe_values[tensor] = safe


@operation
def annotate_min_blocks_per_sm(n: int) -> None:
    """Limits the registers so that `n` blocks fit one SM."""
    current().kernel("T.annotate_min_blocks_per_sm").min_blocks_per_sm = static_int(n, "the blocks per SM", least=1)


@operation
def annotate_restrict_buffers(*tensors: Any) -> None:
    """Declares that these tensors may overlap one another, and that blocks do not race on them.

    It must come before their first use. Without it, each call checks its arguments for overlap.
    """
    builder = current()
    may_alias = builder.may_alias if builder.draft is None else builder.draft.may_alias
    may_alias.update(as_buffer(tensor, "an argument of T.annotate_restrict_buffers").root for tensor in tensors)
    for (one, other), loc in list(builder.draft.taken_apart.items()) if builder.draft else ():
        if builder.may_overlap(one, other):
            raise error(
                f"line {loc.line} has already been read as if `{one}` and `{other}` did not overlap",
                "Move T.annotate_restrict_buffers to the top of the kernel.",
            )


@operation
def annotate_weights(*tensors: Any) -> None:
    """Declares that the preceding kernel does not write these tensors, so their first tiles are fetched while it ends.

    They are fetched into L2, so a wrong declaration costs only time.
    """
    draft = current().kernel("T.annotate_weights")
    for tensor in tensors:
        if (buffer := as_buffer(tensor, "an argument of T.annotate_weights").root).scope != "global":
            raise error(f"T.annotate_weights takes tensors, but `{buffer}` is a tile", "Name the tensor that fills it.")
        draft.weights.add(buffer)


@operation
def annotate_pass_configs(configs: Mapping[Any, object]) -> None:
    """Options for this program. Those given to `compile` win."""
    if not isinstance(configs, Mapping):
        raise error(f"T.annotate_pass_configs takes a dictionary, not {configs!r}")
    current().pass_configs.update({str(getattr(key, "value", key)): value for key, value in configs.items()})


@operation
def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Flags for nvcc. Those given to `compile` come after."""
    current().compile_flags += [flags] if isinstance(flags, str) else flags


@operation
def annotate_l2_hit_ratio(l2_hit_ratio_map: Mapping[Any, float]) -> None:
    """Accepted, with no effect."""
    for tensor, ratio in _by_buffer(l2_hit_ratio_map, "T.annotate_l2_hit_ratio"):
        if tensor.scope != "global" or not 0 <= ratio <= 1:
            raise error(f"an L2 hit ratio is from 0 to 1, for a global tensor; `{tensor}` is given {ratio}")
