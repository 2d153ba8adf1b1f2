"""Loops that get more buffers than they ask for: deeper rings, or a second operand tile. Some have two roles."""

import textwrap

from tests.fuzz.draft import Dice
from tests.fuzz.pipelines import Pipeline
from tests.fuzz.trial import BY_HAND

MOST_STEPS = 9
EACH = "for i, j in T.Parallel(64, 64):"


def _computed(dice, threads):
    """Sets `c` from `b`. Some of these leave a part of it to the next iteration."""
    value = dice.pick("b[{0}, {1}] * 2", "b[{0}, {1}] - Table[k]", "b[{1}, {0}] + k % 2", "a[{0}, {1}] * b[{0}, {1}]")
    whole = f"{EACH} c[i, j] = {value.format('i', 'j')}"
    place = f"(n * {threads} + tx) // 64", f"(n * {threads} + tx + {dice.pick(0, 0, 'k')}) % 64"
    by_threads = f"for n in T.serial({4096 // threads}): c[{', '.join(place)}] = {value.format(*place)}"
    if dice.chance(75):
        return [], [dice.pick(whole, by_threads), *dice.pick([], [], [f"{EACH} c[i, j] += 1"])]
    carrying = dice.pick(
        [f"{EACH} c[i, j] = (T.int32(c[i, j] + b[i, j])) % 3"],
        ["if k % 3 == 0:", f"    {whole}"],
        ["for i, j in T.Parallel(32, 64): c[i + k % 2 * 32, j] = b[i, j]"],
        [EACH, "    if b[i, j] > 0: c[i, j] = b[i, j]"],
    )
    return dice.pick((["T.fill(c, 1)"], carrying), ([], ["if k == 0: T.fill(c, 1)", *carrying]))


def _with_a_computed_operand(dice):
    threads = dice.pick(128, 256)
    before, computing = _computed(dice, threads)
    loads = [f"T.copy(In[(bx + k) * 16, 0], {tile})" for tile in "ab"]
    gemm = dice.pick("T.gemm(a, c, acc)", "T.gemm(c, a, acc, transpose_B=True)", "T.gemm(c, c, acc)")
    return threads, before, [*loads, *computing, gemm, *dice.pick([], [], [], ["T.gemm(a, b, acc)"])], ""


def _with_two_roles(dice):
    threads, loader = dice.pick((256, 0), (256, 1), (384, 0), (384, 2))
    own = f"with T.ws({', '.join(str(group) for group in range(threads // 128) if group != loader)}):"
    before = [f"full, empty = T.alloc_barrier(128), T.alloc_barrier({threads - 128})"]
    before += ["by_tma = False", f"by_tma = {dice.chance(60)}{BY_HAND}"]  # the interpreter has no TMA
    load = "T.tma_copy(In[top, 0], {0}, barrier=full) if by_tma else T.copy(In[top, 0], {0})"
    body = [
        f"top = {dice.pick('k', 'Table[k]', 'bx + k')} * 16",
        f"with T.ws({loader}):",
        f"    T.barrier_wait(empty, (k + 1) % 2){BY_HAND}",
        *(f"    {load.format(tile)}" for tile in "ab"),
        f"    T.barrier_arrive(full){BY_HAND}",
        own,
        f"    T.barrier_wait(full, k % 2){BY_HAND}",
        "    T.gemm(a, b, acc)",
        f"    T.barrier_arrive(empty){BY_HAND}",
    ]
    return threads, before, body, f"{own} "


def _program(dice, threads, before, body, on_its_threads):
    blocks, count = dice.pick(1, 3), dice.pick(MOST_STEPS, 8, 5, 2, 1)
    extent = dice.pick(count, count, f"T.min(Table[bx] * 3, {count})", f"T.min(Table[bx] * 3 - 1, {count})")
    lines = [
        "tx, acc = T.get_thread_binding(), T.alloc_fragment((64, 64), 'float32')",
        "a, b, c = (T.alloc_shared((64, 64), 'float16') for _ in range(3))",
        *before,
        f"{on_its_threads}T.fill(acc, {dice.pick(0, 0, 1)})",
        f"for k in T.Pipelined({extent}, num_stages={dice.pick(0, 1, 2, 2, 3)}):",
        *(f"    {line}" for line in body),
        f"{on_its_threads}T.copy(acc, Out[bx * 64, 0])",
    ]
    arguments = {
        "In": ((256, 64), "float16", -1, 1),
        "Table": ((MOST_STEPS,), "int32", 0, 3),
        "Out": ((blocks * 64, 64), "float32", 0, 3),
    }
    parameters = ", ".join(f"{name}: T.Tensor({shape}, '{dtype}')" for name, (shape, dtype, *_) in arguments.items())
    options = {"pass_configs": {}, "max_sms": None if on_its_threads else dice.pick(None, 2, 1)}
    simulation = {"order": dice.pick("late", "early", "random"), "resident_blocks": 2}
    return (
        f"import tilec.language as T\nARGUMENTS = {arguments}\nOPTIONS = {options}\nSIMULATION = {simulation}\n"
        f"TARGET = 'sm_90a'\nSKEW = 0\n@T.prim_func\ndef main({parameters}):\n"
        f"    with T.Kernel({blocks}, threads={threads}) as bx:\n" + textwrap.indent("\n".join(lines), " " * 8) + "\n"
    )


def stage_program(below):
    dice = Dice(below)
    kind = dice.pick(_with_a_computed_operand, _with_a_computed_operand, _with_two_roles, None)
    source = _program(dice, *kind(dice)) if kind else Pipeline(dice).program()
    odds = {"more_stages": 50 if kind else 100, "double_buffer": 90, "role_registers": 90, "defer_release": 60}
    forced = {f"tilec.{name}": True for name, percent in odds.items() if dice.chance(percent)}
    return f"{source}\nOPTIONS['pass_configs'] |= {forced}\n"
