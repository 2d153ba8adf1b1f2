"""The device functions around the tcgen05 instructions that one thread issues."""

from __future__ import annotations

import functools

from tilec.backends import library
from tilec.backends.calls import Helper, helper
from tilec.hardware.tcgen05 import Form, Scaling


def multiply(form: Form) -> Helper:
    """Takes the accumulator, A, B, the instruction descriptor, whether to add, and then A's and B's scales if any."""
    return _multiply(form.kind.name, form.a_in_tmem, form.blocks, form.weight_stationary, form.scaling)


@functools.cache
def _multiply(kind: str, a_in_tmem: bool, blocks: int, weight_stationary: bool, scaling: Scaling | None) -> Helper:
    sides, a_type, a_operand, a_letter = (
        ("ts", "int", "[%1]", "r") if a_in_tmem else ("ss", "unsigned long long", "%1", "l")
    )
    name = f"tcgen05mma_{sides}_{kind}" + ("_ws" if weight_stationary else "") + ("_pair" if blocks > 1 else "")
    opcode = f"tcgen05.mma{'.ws' if weight_stationary else ''}.cta_group::{blocks}.kind::{kind}"
    parameters = operands = inputs = ""
    if scaling:
        opcode += f".block_scale.block{scaling.block}"
        parameters, operands, inputs = ", int a_scales, int b_scales", ", [%5], [%6]", ', "r"(a_scales), "r"(b_scales)'
    return helper(f"""
        DEVICE void {name}(int sum, {a_type} a, unsigned long long b, unsigned form, bool accumulates{parameters}) {{
          asm volatile("{{ .reg .pred p; setp.ne.b32 p, %4, 0; "
                       "{opcode} [%0], {a_operand}, %2, %3{operands}, p; }}"
                       :: "r"(sum), "{a_letter}"(a), "l"(b), "r"(form), "r"((int)accumulates){inputs} : "memory");
        }}""")


@functools.cache
def commit(blocks: int, is_multicast: bool) -> Helper:
    """Takes the barrier, and then if it is multicast a mask of the cluster's blocks."""
    name = "tcgen05_commit" + ("_pair" if blocks > 1 else "") + ("_to_blocks" if is_multicast else "")
    opcode = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    parameter, rest, inputs = (
        (", unsigned short blocks", ".multicast::cluster.b64 [%0], %1", ', "h"(blocks)')
        if is_multicast
        else ("", ".b64 [%0]", "")
    )
    return helper(
        f"""
        // Arrives once, when all of this thread's earlier MMAs are over.
        DEVICE void {name}(void* barrier{parameter}) {{
          asm volatile("{opcode}{rest};"
                       :: "r"(shared_address(barrier)){inputs} : "memory");
        }}""",
        library.SHARED_ADDRESS,
    )


@functools.cache
def copy_scales(blocks: int) -> Helper:
    return helper(f"""
        DEVICE void tcgen05_copy_scales{"_pair" if blocks > 1 else ""}(int to, unsigned long long from) {{
          asm volatile("tcgen05.cp.cta_group::{blocks}.32x128b.warpx4 [%0], %1;" :: "r"(to), "l"(from) : "memory");
        }}""")
