"""The wgmma emitter: each warpgroup issues one group of instructions, which a later wait completes."""

from __future__ import annotations

import functools
import textwrap

from tilec import dtypes as t
from tilec.backends import library
from tilec.backends.addresses import registers_of
from tilec.backends.calls import Helper, helper, pointer, run
from tilec.backends.descriptors import bind_descriptor
from tilec.backends.mma import metadata_word
from tilec.backends.state import Site, unrolled
from tilec.errors import Loc
from tilec.hardware.mma import PTX_TYPES, WGMMA_M, operand_type
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import WgmmaForm
from tilec.ir.expr import Expr, lt, negate, op
from tilec.ir.stmt import Block, Gemm, Stmt
from tilec.selection.gemms import atom_of


def pin(fragment: Buffer, context: Context, loc: Loc) -> Stmt:
    registers = registers_of(fragment, context)
    return run(library.PIN(pointer(registers[0,]), template=registers.size * fragment.dtype.bytes // 4), loc)


def emit(gemm: Gemm, site: Site) -> Block:
    assert gemm.plan is not None
    context, loc = site.context, gemm.loc
    atom, (m, n, k), warps_m = atom_of(gemm, context), gemm.mnk, gemm.plan.warps_m
    columns = n // gemm.plan.warps_n
    width = atom.wgmma_width(columns)
    assert width is not None
    depth = atom.k * gemm.sparsity
    steps_k = k // depth
    acc, in_registers = context.registers_of(gemm.c.buffer), gemm.a.buffer.scope == "fragment"
    first_row, first_column = site.warp % warps_m // (WARPGROUP // WARP) * WGMMA_M, site.warp // warps_m * columns

    setup, b_at = bind_descriptor(gemm.b, gemm.transpose_b, first_column, context, loc)
    if in_registers:
        held, per_step = context.registers_of(gemm.a.buffer), 4 * atom.per_register
        setup.append(pin(gemm.a.buffer, context, loc))
    else:
        a_setup, a_at = bind_descriptor(gemm.a, not gemm.transpose_a, first_row, context, loc)
        setup = a_setup + setup
    a_transposed = None if in_registers else gemm.transpose_a
    types = gemm.a.buffer.dtype, gemm.b.buffer.dtype, acc.dtype
    product = instruction(WgmmaForm(atom, width, *types, a_transposed, not gemm.transpose_b), gemm.sparsity)
    if gemm.metadata:
        setup.append(pin(gemm.metadata.buffer, context, loc))

    def multiply(step: Expr, i: Expr, j: Expr) -> Block:
        a = (
            pointer(held[(i * steps_k + step) * per_step,])
            if in_registers
            else a_at(i * atom.m * warps_m, step * atom.k)
        )
        result = pointer(acc[i * (columns // 2) + j * (width // 2),])
        accumulates = op("or", negate(gemm.clear), lt(0, step))
        metadata = metadata_word(gemm, i * steps_k + step, site)
        return (run(product(result, a, b_at(j * width, step * depth), accumulates, *metadata), loc),)

    def one_step(step: Expr) -> Block:
        def one_row(i: Expr) -> Block:
            return unrolled("n", columns // width, lambda j: multiply(step, i, j), loc)

        return unrolled("m", m // (atom.m * warps_m), one_row, loc)

    return (
        *setup,
        pin(gemm.c.buffer, context, loc),
        run(library.WGMMA_FENCE(), loc),
        *unrolled("k", steps_k, one_step, loc),
        run(library.WGMMA_COMMIT(), loc),
    )


@functools.cache
def instruction(form: WgmmaForm, sparsity: int = 1) -> Helper:
    a, acc, a_mn_major, b_mn_major = form.a, form.accumulator, form.a_mn_major, form.b_mn_major
    shape = f"m{WGMMA_M}n{form.columns}k{form.atom.k * sparsity}"
    types = (PTX_TYPES[acc], operand_type(a), operand_type(form.b))
    count = form.columns // 2 * acc.bytes // 4
    word, letter = ("float", "+f") if acc.storage is t.float32 else ("unsigned", "+r")
    majors = [b_mn_major] if a_mn_major is None else [a_mn_major, b_mn_major]
    tail = (f", {form.scale_a}, {form.scale_b}" if a.is_float else "") + "".join(
        f", {major:d}" for major in majors if a.bits == 16
    )
    if a_mn_major is None:
        sides, parameter, a_count = "rs", "const void* a", 4
        a_operand, a_inputs = library.operand_list(count, 4), library.constraints("r", "((const unsigned*)a)", 4)
    else:
        sides, parameter, a_count, a_operand, a_inputs = "ss", "unsigned long long a", 1, f"%{count}", '"l"(a)'
    stem, opcode, more_parameters, more_operands, more_inputs = "wgmma", "wgmma.mma_async", "", "", ""
    if sparsity > 1:
        stem, opcode, more_parameters = "wgmma_sparse", "wgmma.mma_async.sp", ", const void* metadata"
        more_operands, more_inputs = f", %{count + a_count + 2}, 0", ', "r"(*(const unsigned*)metadata)'
    name = (
        f"{stem}_{sides}_{shape}_{'_'.join(types)}"
        + ("_a_mn_major" if a_mn_major else "")
        + ("_b_mn_major" if b_mn_major else "")
    )
    name += ("_minus_a" if form.scale_a < 0 else "") + ("_minus_b" if form.scale_b < 0 else "")
    parameters = f"void* accumulator, {parameter}, unsigned long long b, bool accumulates{more_parameters}"
    sums = "\n".join(f'    "{line} "' for line in textwrap.wrap(library.operand_list(0, count) + ",", 110))
    outputs = "\n      ".join(textwrap.wrap(library.constraints(letter, "d", count), 110))
    return helper(
        f"DEVICE void {name}({parameters}) {{\n"
        f"  {word}* d = ({word}*)accumulator;\n"
        f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + a_count + 1}, 0; "\n'
        f'    "{opcode}.sync.aligned.{shape}.{".".join(types)} "\n{sums}\n'
        f'    "{a_operand}, %{count + a_count}{more_operands}, p{tail}; }}"\n'
        f"    : {outputs}\n"
        f'    : {a_inputs}, "l"(b), "r"((int)accumulates){more_inputs});\n'
        "}"
    )
