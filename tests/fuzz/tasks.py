"""Softmaxes, recurrences, convolutions and converted operands, for the decisions that divide their work.

Scores are small integers, so that every weight is a power of two and every sum is exact in any order.
"""

from tests.fuzz.draft import Dice, module_text

MOST_STEPS = 9


def _module(dice, arguments, grid, threads, lines, forced):
    options = {"pass_configs": {f"tilec.{name}": True for name, percent in forced.items() if dice.chance(percent)}}
    options["max_sms"] = dice.pick(2, 4) if "tilec.persistent" in options["pass_configs"] else None
    head = f"with T.Kernel({grid[0]}, {grid[1]}, threads={threads}) as (bx, by):"
    return module_text(dice, arguments, options, head, lines)


def _loop(dice, body):
    count = dice.pick(MOST_STEPS, 8, 5, 2, 1)
    extent = dice.pick(count, count, f"T.min(Table[bx] * 3, {count})", f"T.min(Table[by] * 3 - 1, {count})")
    return [f"for k in T.Pipelined({extent}, num_stages={dice.pick(2, 2, 3, 1, 0)}):", *(f"    {x}" for x in body)]


def _softmax_step(dice, each, each_row):
    """In several spellings, of which some are not quite a softmax."""
    slip = dice.pick(*[None] * 8, "no decay", "old peak", "doubled", "squared", "other row")
    peak = dice.pick(
        ["T.copy(m, old)", "T.reduce_max(s, m, dim=1, clear=False)"],
        ["T.copy(m, old)", "T.reduce_max(s, m, dim=1)", f"{each_row} m[i] = T.max(m[i], old[i])"],
        ["T.reduce_max(s, row, dim=1)", each_row, "    old[i] = m[i]", "    m[i] = T.max(row[i], m[i])"],
    )
    scale = dice.pick("1", "1", "2", "T.float32(1 + bx % 2)")
    decay = dice.pick(f"(old[i] - m[i]) * {scale}", f"old[i] * {scale} - m[i] * {scale}")
    reference = {"old peak": "T.max(old[i], 0)", "other row": "T.max(m[i], 1)"}.get(slip, "m[i]")
    weight = dice.pick(f"(s[i, j] - {reference}) * {scale}", f"s[i, j] * {scale} - {reference} * {scale}")
    factor = {"no decay": "1", "doubled": "-decay[i]", "squared": "decay[i] * T.min(decay[i] * 4, 1)"}
    return [
        *peak,
        f"{each_row} decay[i] = T.exp2({decay})",
        f"{each} s[i, j] = T.exp2({weight})",
        *dice.pick(
            ["T.reduce_sum(s, row, dim=1)", f"{each_row} total[i] = total[i] * decay[i] + row[i]"],
            [f"{each_row} total[i] *= decay[i]", "T.reduce_sum(s, total, dim=1, clear=False)"],
        ),
        "T.copy(s, p)",
    ], factor.get(slip, "decay[i]")


def _softmax(dice):
    threads, rows = dice.pick((256, 64), (256, 64), (128, 64), (256, 128), (128, 16), (128, 24))
    keys, width, grid = dice.pick(32, 64), dice.pick(32, 64, 128), dice.pick((1, 1), (3, 1), (2, 2))
    each, each_sum = (f"for i, j in T.Parallel({rows}, {n}):" for n in (keys, width))
    each_row, top = f"for i in T.Parallel({rows}):", f"(by * {grid[0]} + bx) * {rows}"
    step, factor = _softmax_step(dice, each, each_row)
    # Only the first iteration is sure to show each row a key.
    shown = dice.pick("True", f"k * {keys} + j <= i * 3", "k == 0 or Table[k] > 1", "j == 0 and k % 4 == 0")
    rest = [f"{each_sum} acc[i, j] *= {factor}", f"T.copy(In[k * {keys} + 7, 0], v)"]
    body = [
        f"T.copy(In[k * {keys}, 0], key)",
        "T.gemm(q, key, s, transpose_B=True, clear_accum=True)",
        f"{each} s[i, j] = T.if_then_else({shown}, T.clamp(s[i, j], -2, T.min(k - 1, 1)), -T.infinity('float32'))",
        *dice.pick([*step, *rest], [*step[:-1], *rest, step[-1]]),
        "T.gemm(p, v, acc)",
    ]
    store = dice.pick(
        [f"T.copy(acc, Out[{top}, 0])"],
        [f"{each_sum} Out[{top} + i, j] = acc[i, j] + total[i] + Table[j % 8]"],
        ["T.copy(acc, staged)", f"T.copy(staged, Out[{top}, 0])"],
        ["T.copy(acc, staged)", f"{each_sum} Out[{top} + i, j] = staged[{rows - 1} - i, j]"],
        ["T.reduce_max(acc, row, dim=1)", f"{each_sum} Out[{top} + i, j] = acc[i, j] - row[i]"],
    )
    lines = [
        f"q, key = T.alloc_shared(({rows}, 32), 'float16'), T.alloc_shared(({keys}, 32), 'float16')",
        f"v, staged = T.alloc_shared(({keys}, {width}), 'float16'), T.alloc_shared(({rows}, {width}), 'float32')",
        f"s, acc = T.alloc_fragment(({rows}, {keys}), 'float32'), T.alloc_fragment(({rows}, {width}), 'float32')",
        f"p = T.alloc_{dice.pick('fragment', 'fragment', 'shared')}(({rows}, {keys}), 'float16')",
        f"m, old, row, decay, total = (T.alloc_fragment(({rows},), 'float32') for _ in range(5))",
        f"T.copy(In[{top}, 32], q)",
        "T.clear(acc)",
        *dice.pick(["T.fill(m, -T.infinity('float32'))", "T.clear(total)"], ["T.fill(m, -1)", "T.fill(total, 1)"]),
        *_loop(dice, body),
        *store,
        f"{each_row} Rows[{top} + i] = total[i] + m[i]",
    ]
    arguments = {
        "In": ((600, 128), "float16", -1, 1),
        "Table": ((MOST_STEPS,), "int32", 0, 3),
        "Out": ((4 * rows - 3, width), "float32", 0, 3),
        "Rows": ((4 * rows,), "float32", 0, 3),
    }
    forced = {"split_k": 55, "split_last_wave": 30, "hand_off": 70, "rotate": 20, "persistent": 15}
    return _module(dice, arguments, grid, threads, lines, forced)


def _recurrence(dice):
    each = "for i, j in T.Parallel(64, 64):"
    small = "T.int32({}[i, j]) % 3 - 1".format
    output = [
        "T.gemm(a, handed, s, clear_accum=True)",
        *dice.pick([], [f"{each} p[i, j] = {small('s')}", "T.gemm(p, b, s)"], ["T.gemm(b, a, s, transpose_B=True)"]),
        f"T.copy(s, Out[(bx * {MOST_STEPS} + k) * 64, 0])",
    ]
    update = [
        *dice.pick([], [f"{each} state[i, j] *= Table[k] % 2"]),
        *dice.pick(["T.gemm(a, b, state)"], [f"{each} c[i, j] = a[j, i] * b[i, j]", "T.gemm(c, b, state)"]),
    ]
    body = [
        *(f"T.copy(In[(bx + k) * 16 + {at}, 0], {tile})" for at, tile in enumerate("ab")),
        f"{each} handed[i, j] = {small('state')}",
        *dice.pick([*output, *update], [*update, *output]),
    ]
    lines = [
        "a, b, c, handed = (T.alloc_shared((64, 64), 'float16') for _ in range(4))",
        "s, state, p = (T.alloc_fragment((64, 64), dtype) for dtype in ('float32', 'float32', 'float16'))",
        f"T.fill(state, {dice.pick(0, 1)})",
        *_loop(dice, body),
        "T.copy(state, Last[bx * 64, 0])",
    ]
    arguments = {
        "In": ((256, 64), "float16", -1, 1),
        "Table": ((MOST_STEPS,), "int32", 0, 3),
        "Out": ((3 * MOST_STEPS * 64, 64), "float32", 0, 3),
        "Last": ((3 * 64, 64), "float32", 0, 3),
    }
    return _module(dice, arguments, (dice.pick(1, 3), 1), 256, lines, {"split_recurrence": 90, "persistent": 25})


_PRODUCTS = {"split_k": 20, "split_last_wave": 25, "persistent": 30, "multicast": 40}


def _convolution(dice):
    images, height, width, channels = (
        dice.pick(1, 3),
        dice.pick(9, 8, 16, 5),
        dice.pick(11, 8, 16, 70),
        dice.pick(32, 64),
    )
    taps_y, taps_x, pad_y, pad_x = dice.pick(3, 1, 2), dice.pick(3, 1, 2), dice.pick(1, 0, 2), dice.pick(1, 0, 2)
    stride_y, stride_x, dilation = dice.pick(1, 1, 2), dice.pick(1, 2, 3), dice.pick(1, 1, 2)
    if is_builtin := dice.chance(50):
        taps_y, pad_y, stride_y = taps_x, pad_x, stride_x
    down = (height + 2 * pad_y - dilation * (taps_y - 1) - 1) // stride_y + 1
    across = (width + 2 * pad_x - dilation * (taps_x - 1) - 1) // stride_x + 1
    pixels, depth, rows = images * down * across, taps_y * taps_x * channels, dice.pick(64, 128)
    load = [f"T.im2col(In, a, by, k, {taps_x}, {stride_x}, {dilation}, {pad_x})"]
    if not is_builtin:
        value = f"In[pixel // {down * across}, y, x, column % {channels}]"
        inside = f"y >= 0 and x >= 0 and y < {height} and x < {width}"
        load = [
            f"for i, j in T.Parallel({rows}, 32):",
            f"    pixel, column = by * {rows} + {dice.pick('i', 'i', 'i', 'i + 3', 'i * 2')}, k * 32 + j",
            f"    y = pixel % {down * across} // {across} * {stride_y} + column // {taps_x * channels} * {dilation}",
            f"    x = pixel % {across} * {stride_x} + column // {channels} % {taps_x} * {dilation} - {pad_x}",
            f"    y = y - {pad_y}",
            f"    a[i, j] = {dice.pick(value, f'T.if_then_else({inside}, {value}, 0)')}",
        ]
    lines = [
        f"a, b = T.alloc_shared(({rows}, 32), 'float16'), T.alloc_shared((32, 32), 'float16')",
        f"acc = T.alloc_fragment(({rows}, 32), 'float32')",
        "T.clear(acc)",
        f"for k in T.Pipelined({depth // 32}, num_stages=3):",
        *(f"    {line}" for line in (*load, "T.copy(Weights[k * 32, bx * 32], b)", "T.gemm(a, b, acc)")),
        f"T.copy(acc, Out[by * {rows}, bx * 32])",
    ]
    arguments = {
        "In": ((images, height, width, channels), "float16", -2, 2),
        "Weights": ((depth, 64), "float16", -2, 2),
        "Out": ((pixels, 64), "float32", 0, 3),
    }
    return _module(dice, arguments, (dice.pick(1, 2), min(-(-pixels // rows), 5)), 128, lines, _PRODUCTS)


def _converted(dice):
    dtype, wide = dice.pick(("float16", "float32"), ("int8", "int32"), ("float8_e4m3fn", "float32"), ("float32",) * 2)
    threads, rows = dice.pick((128, 64), (256, 128), (384, 192))
    convert, gemm = [], "T.gemm(a, b, acc)"
    if dtype == "float16":
        value = dice.pick("b[j, i]", "b[i, j] * Table[k] - Table[j % 8]", "b[i, j] + bx", "b[i, j] * a[i, j]")
        convert = [f"for i, j in T.Parallel(64, 64): c[i, j] = {value}"]
        gemm = dice.pick("T.gemm(a, c, acc)", "T.gemm(a, c, acc); T.gemm(a, c, acc, transpose_B=True)")
    loads = [f"T.copy(In[by * {rows}, k * 64], a)", "T.copy(In[k * 64, bx * 64], b)"]
    lines = [
        f"a, b, c = (T.alloc_shared((n, 64), '{dtype}') for n in ({rows}, 64, 64))",
        f"acc = T.alloc_fragment(({rows}, 64), '{wide}')",
        "T.clear(acc)",
        *_loop(dice, [*dice.pick(loads, loads[::-1]), *convert, gemm]),
        f"T.copy(acc, Out[by * {rows}, bx * 64])",
    ]
    arguments = {
        "In": ((560, 560), dtype, -2, 2),
        "Table": ((MOST_STEPS,), "int32", 0, 3),
        "Out": ((2 * rows - 5, 192), wide, 0, 3),
    }
    forced = _PRODUCTS | {"producer_converts": 90, "transpose_tiles": 90}
    source = _module(dice, arguments, dice.pick((1, 1), (3, 2), (2, 2)), threads, lines, forced)
    return f"{source}\nOPTIONS['pass_configs']['tilec.register_operands'] = False\n"


def task_program(below):
    dice = Dice(below)
    return dice.pick(_softmax, _softmax, _softmax, _recurrence, _convolution, _convolution, _converted, _converted)(
        dice
    )
