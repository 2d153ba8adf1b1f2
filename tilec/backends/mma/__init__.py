"""The mma.sync emitter: each warp loads one K step of its operands into registers, and multiplies them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from tilec import dtypes as t
from tilec.backends import library
from tilec.backends.calls import Helper, helper, pointer, run
from tilec.backends.loops import lower_parallel
from tilec.backends.mma.scales import Scales
from tilec.backends.state import Site, unrolled
from tilec.backends.transposed import ROWS, load_transposed_bytes
from tilec.hardware.mma import COLUMN, MMA_N, PTX_TYPES, ROW, Atom, operand_type
from tilec.hardware.targets import WARP, Feature
from tilec.hardware.tcgen05 import E8M0, MXFP8, Scaling
from tilec.ir.buffer import Buffer, Region
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, const, lt, op, select
from tilec.ir.scaled import ScaledGemm, scaling_of
from tilec.ir.stmt import Block, For, Gemm, Stmt, guarded, parallel, store
from tilec.layout.fragment import FragmentLayout
from tilec.math import cdiv
from tilec.selection.gemms import atom_of

# The code that loads one K step of an operand, and the first register of each of the warp's atoms.
_Loaded = tuple[Block, Callable[[Expr], Load]]
_UNIT_SCALES = "the block-scaled instruction runs, with scales of 1"


def emit(gemm: Gemm, site: Site) -> Block:
    assert gemm.plan is not None
    context, loc = site.context, gemm.loc
    atom, (m, n, k), warps = atom_of(gemm, context), gemm.mnk, (gemm.plan.warps_m, gemm.plan.warps_n)
    steps_m, steps_n = atom.steps(m, n, *warps)
    acc = context.registers_of(gemm.c.buffer)
    deep = replace(atom, k=atom.k * gemm.sparsity)  # as B sees it
    steps_k = cdiv(k, deep.k)
    step = Var.counter("k", steps_k)
    loop = For(step, as_expr(steps_k), (), "unrolled", loc=loc)

    a_layout = atom.operand_a(steps_m * atom.m * warps[0], atom.k, *warps)
    b_layout = deep.operand_b(steps_n * MMA_N * warps[1], deep.k, *warps)

    def paired(region: Region, layout: FragmentLayout, atoms: int, is_left: bool) -> _Loaded:
        to = Buffer.new(f"{region.buffer.name}_step", (layout.registers,), region.buffer.dtype, "local")
        first = site.warp % warps[0] * atom.m if is_left else site.warp // warps[0] * steps_n * MMA_N
        apart = ROWS * warps[0] if is_left else ROWS

        def source(band: Expr, within: Expr) -> Load:
            return region.at((step * atom.k + within, first + band * apart))

        loads = load_transposed_bytes(source, to, is_left, site, loc)
        return loads, lambda number: to[number * (layout.registers // atoms),]

    if gemm.plan.paired[ROW]:
        load_a, a_atom = paired(gemm.a, a_layout, steps_m, is_left=True)
    else:
        load_a, a_atom = _operand(gemm.a, not gemm.transpose_a, a_layout, steps_m, atom, loop, site)
    if gemm.plan.paired[COLUMN]:
        load_b, b_atom = paired(gemm.b, b_layout, steps_n, is_left=False)
    else:
        load_b, b_atom = _operand(gemm.b, gemm.transpose_b, b_layout, steps_n, deep, loop, site)
    rows = a_layout.shape[ROW], b_layout.shape[ROW]
    scales = Scales(gemm, atom, rows, loop, site) if isinstance(gemm, ScaledGemm) else None
    types = a_atom(step).dtype, b_atom(step).dtype, acc.dtype
    product = instruction(atom, *types, gemm.sparsity, scaling_of(gemm))
    may_scale = context.target.has(Feature.MMA_SCALED) and MXFP8.kind.code(types[0]) is not None
    if may_scale and not (scales or gemm.metadata) and context.decide("unit_scales", loc, _UNIT_SCALES):
        product = _with_unit_scales(product, instruction(atom, *types, scaling=MXFP8))

    def multiply(i: Expr, j: Expr) -> Block:
        result = acc[(i * steps_n + j) * (atom.m * MMA_N // WARP),]
        operands = pointer(result), pointer(a_atom(i)), pointer(b_atom(j))
        others = scales.arguments(i, j) if scales else metadata_word(gemm, i * steps_k + step, site)
        return (run(product(*operands, *others), loc),)

    products = unrolled("n", steps_n, lambda j: unrolled("m", steps_m, lambda i: multiply(i, j), loc), loc)
    clear = guarded(gemm.clear, unrolled("r", acc.size, lambda r: [store(acc[r,], 0, loc)], loc), loc)
    body = *load_a, *load_b, *products
    return *clear, *(scales.loop(body) if scales else [replace(loop, body=body)])


def metadata_word(gemm: Gemm, number: Expr, site: Site) -> list[Expr]:
    """For a sparse GEMM, the argument that a warp's instruction of this number takes besides the others."""
    return [pointer(site.context.registers_of(gemm.metadata.buffer)[number * 2,])] if gemm.metadata else []


def _operand(
    region: Region, k_is_last: bool, layout: FragmentLayout, atoms: int, atom: Atom, steps: For, site: Site
) -> _Loaded:
    context, source, loc = site.context, region.buffer, steps.loc
    rows, k = region.extents[-2:] if k_is_last else region.extents[:-3:-1]
    dtype = source.dtype if source.dtype in atom.inputs else atom.inputs[0]
    per_atom = layout.registers // atoms
    if source.scope == "fragment" and dtype is source.dtype and k % atom.k == 0:
        held = context.registers_of(source)
        return (), lambda number: held[(number * (k // atom.k) + steps.var) * per_atom,]

    def element(at: tuple[Var, ...]) -> list[Stmt]:
        # Rows beyond the tile feed results that nothing reads, but K beyond it must add zero.
        row = op("min", at[0], rows - 1) if source.scope == "shared" else at[0]
        column = steps.var * atom.k + at[1]
        value = cast(region.at((row, column) if k_is_last else (column, row)), dtype)
        return [store(tile[at], select(lt(column, k), value, const(0, dtype)), loc)]

    tile = Buffer.new(f"{source.name}_step", layout.shape, dtype, "fragment", loc)
    context.fragments[tile] = layout
    loads = lower_parallel(replace(parallel(layout.shape, element, loc), layout=layout), site.inside(steps))
    return loads, lambda number: context.registers_of(tile)[number * per_atom,]


@functools.cache
def instruction(
    atom: Atom, a: t.DType, b: t.DType, acc: t.DType, sparsity: int = 1, scaling: Scaling | None = None
) -> Helper:
    shape, types = f"m{atom.m}n{MMA_N}k{atom.k * sparsity}", (PTX_TYPES[acc], operand_type(a), operand_type(b))
    word, letter = ("double", "d") if a is t.float64 else ("unsigned", "r")
    sum_word, sum_letter = ("float", "f") if acc.storage is t.float32 else (word, letter)
    a_count, b_count = (rows * atom.k // WARP // atom.per_register for rows in (atom.m, MMA_N * sparsity))
    count = atom.m * MMA_N // WARP // max(1, 4 // acc.bytes)
    sums = library.operand_list(0, count)
    left, right = library.operand_list(count, a_count), library.operand_list(count + a_count, b_count)
    name, opcode, parameters = "mma_sync", "mma", "void* accumulator, const void* left, const void* right"
    operands = f"{sums}, {left}, {right}, {sums}"
    inputs = f"{library.constraints(letter, 'a', a_count)}, {library.constraints(letter, 'b', b_count)}"
    if sparsity > 1:
        name, opcode = "mma_sparse_sync", "mma.sp::ordered_metadata"
        parameters += ", const void* metadata"
        operands += f", %{count + a_count + b_count}, 0"
        inputs += ', "r"(*(const unsigned*)metadata)'
    kind = scale_type = ""
    if scaling:
        types = (types[0], "e2m1", "e2m1") if scaling.bits == 4 else types
        name, shape = f"mma_scaled_sync_{scaling.block}", f"m{atom.m}n{MMA_N}k{scaling.depth}"
        kind = f".kind::{'mxf4nvf4' if scaling.bits == 4 else 'mxf8f6f4'}.block_scale.scale_vec::{scaling.count}X"
        scale_type = ".ue8m0" if scaling.dtype == E8M0 else ".ue4m3"
        parameters += ", const void* left_scales, const void* right_scales"
        held = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}[scaling.count]
        for number, side in enumerate(("left", "right"), count + a_count + b_count):
            operands += f", %{number}, {{0, 0}}"  # from the first byte, and the quad's first lanes
            inputs += f', "r"((unsigned)*(const {held}*){side}_scales)'
    return helper(f"""
        DEVICE void {name}_{shape}_{"_".join(types)}({parameters}) {{
          {sum_word}* d = ({sum_word}*)accumulator;
          const {word} *a = (const {word}*)left, *b = (const {word}*)right;
          asm volatile("{opcode}.sync.aligned.{shape}.row.col{kind}.{".".join(types)}.{types[0]}{scale_type} "
                       "{operands};"
                       : {library.constraints("+" + sum_letter, "d", count)}
                       : {inputs});
        }}""")


@functools.cache
def _with_unit_scales(plain: Helper, scaled: Helper) -> Helper:
    """QuACK reports twice the plain instruction's rate for the scaled one, on an RTX 5090."""
    return helper(
        f"""
        // The same source may be built for a card without block scales.
        DEVICE void {plain.name}_unit_scales(void* accumulator, const void* left, const void* right) {{
        #if __CUDA_ARCH__ / 100 == 12
          const unsigned char one = {MXFP8.one};
          {scaled.name}(accumulator, left, right, &one, &one);
        #else
          {plain.name}(accumulator, left, right);
        #endif
        }}""",
        plain,
        scaled,
    )
