"""Legal tile programs, as source. GEMMs and loops follow the usual patterns, with random statements in between."""

from tests.fuzz.draft import ZERO, Block, Dice, Index
from tests.fuzz.oddities import Oddities

# Listed here, so that a new option does not change what each seed stands for.
DECISIONS = (
    "swap_operands", "fold_clears", "guard_masks", "hold_operands", "defer_release", "early_loads", "rotate",
    "warp_stores", "multicast", "persistent", "defer_stores", "tile_counter", "tile_order", "cache_hints", "late_sums",
    "skip_ones", "take_turns", "hold_waits", "dependent_launch", "issuer_warp", "double_sums",
)  # fmt: skip
NARROW_DECISIONS = (  # which few programs leave open, so they are set more often
    "more_threads", "register_operands", "transpose_tiles", "permute_k", "stage_scales", "decode_tables",
    "compact_loops", "producer_gathers", "own_rings", "tile_sums", "skip_joins", "split_k",
)  # fmt: skip
SWITCHES = ("wgmma", "tcgen05", "tma", "warp_specialize", "share_sm")
OFTEN_FORCED = ("persistent", "multicast", "tile_counter", "take_turns", "skip_ones", "swap_operands", "defer_stores")
TYPES = [  # of a GEMM's operands, and of its sums
    *[("float16", "float32")] * 6, *[("bfloat16", "float32")] * 3, ("float16", "float16"), ("float32", "float32"),
    ("int8", "int32"), ("uint8", "int32"), ("float8_e4m3fn", "float32"), ("float8_e5m2", "float32"),
    ("float64", "float64"),
]  # fmt: skip
THEMES = ("addresses", "control", "statements", "layouts", "loads", "operands", "elements", "stores")
MOST_ITERATIONS = 12  # of all the loops around a statement


def _geometry(dice, narrow):
    """Threads, then M, N and K of the first GEMM."""
    depth = dice.pick(32, 64) if "8" in narrow else dice.pick(16, 32, 32, 48, 64)
    kind = "odd" if narrow == "float64" else dice.pick("full", "full", "full", "full", "full", "thin", "odd", "odd")
    if kind == "full" and dice.chance(8):
        return *dice.pick((128, 128, 128), (256, 256, 32), (128, 192, 32), (256, 128, 256), (512, 128, 64)), depth
    if kind == "full":
        threads, rows = dice.pick((128, 64), (128, 64), (128, 128), (256, 128), (256, 128), (256, 64), (384, 192))
        return threads, rows, dice.pick(32, 64, 64, 16, 32, 48, 24, 96, 40), depth
    if kind == "thin":
        return dice.pick(128, 128, 256), dice.pick(16, 8, 24, 32, 48), dice.pick(64, 128), depth
    threads = dice.pick(32, 64, 128, 96, 160, 192, 48, 100)
    sizes = (16, 8, 5, 12) if threads % 32 else (16, 32, 24, 8, 40, 17, 5, 1, 33, 48)
    return threads, dice.pick(*sizes), dice.pick(*sizes), dice.pick(*sizes)


class Writer(Oddities):
    has_plain_grid = False  # whether the blocks must run as the grid numbers them

    def __init__(self, dice):
        self.settings = {}
        dice.wildness = dice.pick(0, 0, 3, 3, 8, 8, 20)
        dice.theme = dice.pick(None, None, *THEMES)
        narrow, wide, threads, self.m, self.n, self.k = self.kernel_kind(dice)
        grid = dice.pick((1, 1), (2, 1), (1, 3), (3, 1), (2, 2), (2, 2), (3, 2), (1, 2), (5, 1))
        super().__init__(dice, narrow, wide, threads, grid)
        self.budget = dice.pick(0, 1, 1, 2, 3, 5) + 2 * (
            dice.theme in ("control", "statements")
        )  # of statements beyond the first pattern

    def kernel_kind(self, dice):
        narrow, wide = dice.pick(*TYPES)
        return narrow, wide, *_geometry(dice, narrow)

    def program(self):
        dice, body = self.dice, Block()
        if dice.chance(12) and not self.has_plain_grid:
            self.declarations.append(f'T.use_swizzle({dice.pick(2, 3, 4)}, order="{dice.pick("row", "column")}")')
        self.begin(body)
        self.some(body, 35)
        self.close(body)
        if not any(name.startswith("Out") for name in self.arguments):
            self.pattern(body)
            self.close(body)
        self.end(body)
        extents = [self.scalar(at.count) if dice.chance(15) else at.count for at in (self.bx, self.by)]
        head = f"with T.Kernel({extents[0]}, {extents[1]}, threads={self.threads}) as (bx, by):"
        if dice.chance(12):
            head = f"with T.Kernel(1, {extents[1]}, {extents[0]}, threads={self.threads}) as (_, by, bx):"
        if dice.chance(6) and not self.has_plain_grid and not any("thread_return" in line for line in body.lines):
            head, each_tile, body = f"with T.Kernel(2, threads={self.threads}) as worker:", body, Block()
            body.nest(f"for bx, by in T.Persistent([{extents[0]}, {extents[1]}], 2, worker, group_size=2):", each_tile)
        simulation = {"order": dice.pick("late", "early", "random"), "resident_blocks": dice.pick(1, 2)}
        settings = {"OPTIONS": self.options(), "SIMULATION": simulation, "SKEW": dice.pick(*[0] * 24, 8)}
        forced = {f"tilec.{name}": dice.chance(70) for name in NARROW_DECISIONS if dice.chance(25)}
        if dice.chance(15):
            forced["tilec.weights_first"] = True
        if dice.chance(15):
            forced["tilec.cluster_size"] = dice.pick(4, 4, 8)
        settings["OPTIONS"]["pass_configs"] = forced | settings["OPTIONS"]["pass_configs"]
        return self.source(head, body, settings | self.settings)

    def begin(self, body):
        self.dice.pick(*[self.pattern] * 6, self.loop, self.loop, self.branch, self.elementwise)(body)

    def end(self, body):
        """Adds what must come after all the tile operations."""

    def options(self):
        dice = self.dice
        chosen = {name: True for name in OFTEN_FORCED if dice.chance(45)}
        chosen |= {name: dice.pick(True, False) for name in DECISIONS if dice.chance(8)}
        chosen |= {name: False for name in (*SWITCHES, "issuer_warp") if dice.chance(5)}
        options = {"pass_configs": {f"tilec.{name}": value for name, value in chosen.items()}}
        if dice.chance(40):
            options["pass_configs"]["tl.enable_fast_math"] = True
        if chosen.get("persistent") and dice.chance(70):  # on a card too, a block then takes several tiles
            options["max_sms"] = dice.pick(2, 1)
        return options

    def close(self, block):
        """Whatever nothing has read yet is stored, so that every statement shows in the result."""
        for tile in [tile for tile in block.tiles if not tile.is_seen]:
            self.store(block, tile)

    def some(self, block, percent=None):
        while self.budget > 0 and (self.dice.wild(2, "statements") if percent is None else self.dice.chance(percent)):
            self.budget -= 1
            self.statement(block)

    def statement(self, block):
        dice, tiles = self.dice, [tile for tile in block.visible() if len(tile.shape) == 2]
        kinds = ["change", "change", "store", "reduce", "convert", "reload", "scan", *["oddity"] * 3] * bool(tiles)
        kinds += ["gemm", "gemm", "part"]
        kinds += ["loop", "branch", "branch", "pattern"] * (block.depth < 3) + ["jump", "jump"] * (not block.is_partial)
        kind = dice.pick(*kinds)
        if kind in ("gemm", "loop", "branch", "pattern", "jump", "part"):
            getattr(self, kind)(block)
            return
        tile = dice.pick(*tiles)
        if kind == "convert" or (kind == "reload" and not tile.is_small):
            shape, dtype = dice.pick(tile.shape, tile.shape, tile.shape[::-1]), dice.pick(self.narrow, *self.types)
            self.derive(block, tile, self.new(block, "tile", shape, dtype, dice.pick("fragment", "shared")))
        elif kind == "reload":
            self.load(block, tile, (self.by, self.step(block)))
        else:
            getattr(self, kind)(block, tile)

    def elementwise(self, block):
        tile = self.new(block, "x", (self.m, self.n), self.dice.pick(*self.types), self.dice.pick("fragment", "shared"))
        self.load(block, tile, (self.by, self.bx))
        self.budget += 3
        self.some(block, 85)

    def step(self, block):
        return block.counters[-1] if block.counters else ZERO

    def condition(self, block):
        known = [at for at in (self.bx, self.by, *block.counters) if at.count > 1]
        at = self.dice.pick(
            *known, self.looked_up, self.carried, self.own_result, lambda _: self.own_result(block, False)
        )
        return f"{(at(block) if callable(at) else at).text} {self.dice.pick('!= 1', '> 0', '% 2 == 0', '== 2')}"

    def jump(self, block):
        ways = ["continue", "break"] * 3 * bool(block.counters)
        block.add(f"if {self.condition(block)}:", f"    {self.dice.pick(*ways, 'T.thread_return()')}")

    def maybe_jump(self, block):
        if self.dice.wild(0.5, "control") and not block.is_partial:
            self.jump(block)

    def part(self, block):
        def write(inner, threads):
            whole, self.m = self.m, min(self.m, threads // 2)
            self.anything(inner)
            self.close(inner)
            self.m = whole

        self.some_threads(block, write)

    def branch(self, block, write=None):
        condition, then, otherwise = self.condition(block), Block(block), Block(block)
        (write or self.anything)(then)
        self.close(then)
        if has_else := self.dice.chance(40):
            self.statement(otherwise) if self.dice.chance(60) else self.gemm(otherwise)
            self.close(otherwise)
        block.nest(f"if {condition}:", then)
        if has_else:
            block.nest("else:", otherwise)

    def anything(self, block):
        self.dice.pick(self.gemm, self.statement, self.pattern if block.depth < 3 else self.gemm)(block)
        self.some(block, 40)

    def loop(self, block, write=None):
        dice, name = self.dice, self.name("k")
        most = max(
            1, min(dice.pick(3, 2, 5, 4, 1, 7) if write else dice.pick(2, 3), MOST_ITERATIONS // block.iterations)
        )
        kind = dice.pick("constant", "constant", "constant", "scalar", "block", "table")
        if kind == "table" and most >= 3:
            extent = dice.usually(self.looked_up, self.own_result)(block).text
        elif kind == "block":
            extent = f"T.min({dice.pick('bx + 1', 'by * 2 + 1', 'bx + by', 'by + 2')}, {most})"
        else:
            extent = self.scalar(dice.usually(most, 0, 1)) if kind == "scalar" else most
        stages = dice.pick(2, 3, 2, 1, 4) if write or dice.chance(50) else 0
        head = f"for {name} in T.Pipelined({extent}, num_stages={stages}):"
        inner = Block(block, Index(name, most))
        form = dice.usually("pipelined", "serial", "backwards", "offset", "while", "unrolled", theme="control")
        if form == "offset":
            head = f"for {name}_from_2 in T.Pipelined(2, {extent} + 2, num_stages={stages}):"
            inner.add(f"{name} = {name}_from_2 - 2")
        elif form == "backwards":
            head = f"for {name} in range({extent} - 1, -1, -1):"
        elif form == "while":
            block.add(f'{name}_next = T.alloc_var("int32"{", init=0" * bool(block.depth or dice.chance(50))})')
            head = f"while {name}_next < {extent}:"
            inner.add(f"{name} = {name}_next + 0", f"{name}_next += 1")
        elif form != "pipelined":
            head = (
                f"for {name} in {'T.unroll' if form == 'unrolled' and extent in (1, 2, 3) else 'T.serial'}({extent}):"
            )
        self.some(inner)
        self.maybe_jump(inner)
        if write and inner.depth < 3 and dice.wild(1.5, "control"):
            self.branch(inner, write)
        else:
            (write or self.anything)(inner)
        self.maybe_jump(inner)
        self.some(inner)
        self.close(inner)
        block.nest(head, inner)

    def accumulator(self, block, shape, is_set=True):
        acc = self.new(block, "acc", shape, self.wide, "fragment", False)
        if is_set and self.dice.wild(2):
            self.load(block, acc, (self.by, self.bx))
        elif is_set:
            block.add(self.dice.usually(f"T.clear({acc.written()})", f"T.fill({acc}, 1)"))
        return acc

    def operand(self, block, stem, shape, along, outside=10):
        """The text of a GEMM's operand. `outside` is the chance that it is loaded ahead of the loop."""
        dice, (rows, columns) = self.dice, shape
        fitting = [x for x in block.visible() if (x.shape, x.dtype, x.is_small) == (shape, self.narrow, True)]
        if fitting and dice.wild(3, "operands"):
            tile = dice.pick(*fitting)
            return (self.load(block, tile, along) if dice.chance(40) else tile).read().name
        while block.parent and not block.hides_fragments and dice.chance(outside):
            block, outside = block.parent, 30
            along = [at if at in (self.bx, self.by, *block.counters) else ZERO for at in along]
        scope = "fragment" if (dice.wild(1.5, "operands") if stem == "a" else dice.wild(0.3)) else "shared"
        if block.visible() and dice.wild(1.5, "elements"):
            source = dice.pick(*block.visible())
            return self.derive(block, source, self.new(block, stem, shape, self.narrow, scope)).read().name
        if scope == "shared" and dice.wild(0.5):
            return self.staged_by_hand(block, stem, shape, along)
        if not dice.wild(1, "operands"):
            return self.load(block, self.new(block, stem, shape, self.narrow, scope), along).read().name
        down, across = dice.pick((8, 0), (0, columns), (rows, 0), (0, 16), (3, 0))
        tile = self.load(
            block, self.new(block, stem, (rows + down, columns + across), self.narrow, scope), along
        ).read()
        half = dice.pick("0", "1", "1", f"({self.step(block).text} + bx) % 2" if scope == "shared" else "1")
        top, left = (f"{half} * {n}" if n else "0" for n in (down, across))
        return f"{tile}[{top} : {top} + {rows}, {left} : {left} + {columns}]"

    def staged_by_hand(self, block, stem, shape, along):
        ring = self.tile(block, stem, (2, *shape), self.narrow, "shared")
        extents = [at.count * extent for at, extent in zip(along, shape, strict=True)]
        tensor = self.tensor("In", extents, self.narrow, self.low, self.high)
        stage = f"{ring}[{self.step(block).text} % 2, :, :]"
        block.add(f"T.copy({tensor}[{along[0].times(shape[0])}, {along[1].times(shape[1])}], {stage})")
        return stage

    def gemm(self, block, acc=None, a=None, clear="False", outside=10):
        """Adds a product to `acc`. `a` is its left operand, if that is given."""
        dice, step = self.dice, self.step(block)
        if acc is None:
            sums = [x for x in block.visible() if x.name.startswith("acc")]
            if sums and dice.chance(75):
                acc, clear = dice.pick(*sums), dice.usually("False", "True", f"{step.text} == 0", "bx == 1")
            else:
                acc, clear = self.accumulator(block, (self.m, self.n), False), "True"
        (m, n), k = acc.shape, self.k if a is None else a.shape[1]
        is_16_bits = self.narrow in ("float16", "bfloat16")
        flip_a = a is None and (dice.chance(15) if is_16_bits else dice.wild())
        flip_b = dice.chance(50) if is_16_bits else not dice.wild()
        order_a, order_b = (slice(None, None, -1 if flip else 1) for flip in (flip_a, flip_b))
        a = a.read() if a else self.operand(block, "a", (m, k)[order_a], (self.by, step)[order_a], outside)
        b = self.operand(block, "b", (k, n)[order_b], (step, self.bx)[order_b])
        self.some(block)
        keywords = ["transpose_A=True"] * flip_a + ["transpose_B=True"] * flip_b
        keywords += [f"policy=T.GemmWarpPolicy.{dice.pick('FullRow', 'FullCol')}"] if dice.chance(20) else []
        keywords += [f"clear_accum={clear}"] * (clear != "False")
        whole = [(a, b, acc)]
        if "[" not in f"{a}{b}" and min(m, n, k) > 2 and dice.chance(12):  # in two halves along M, N or K
            axis, extent = dice.pick(("k", k), ("n", n), ("m", m))
            whole = [
                [
                    f"{tile}[{', '.join(half if name == axis else ':' for name in axes)}]"
                    for tile, axes in ((a, "mk"[order_a]), (b, "kn"[order_b]), (acc, "mn"))
                ]
                for half in (f":{extent // 2}", f"{extent // 2}:")
            ]
        for number, operands in enumerate(whole):
            adds = number and axis == "k" and clear != "False"
            block.add(f"T.gemm({', '.join(map(str, (*operands, *(keywords[:-1] if adds else keywords))))})")
        acc.written()
        return acc

    def pattern(self, block):
        patterns = [self.product, self.product, self.chain, self.chain, self.promoted, self.gated, self.stream]
        self.dice.pick(*patterns, *patterns, self.recurrence, self.mixed)(block)

    def product(self, block):
        acc = self.accumulator(block, (self.m, self.n))
        self.loop(block, lambda inner: self.gemm(inner, acc))
        if self.dice.chance(25):
            self.change(block, acc)

    def mixed(self, block):
        """GEMMs of several types add to one accumulator."""
        acc, usual = self.accumulator(block, (self.m, self.n)), self.narrow
        types = ("float16", "bfloat16", "float32") if self.wide == "float32" and self.high > 1 else (usual,)

        def iteration(inner):
            self.gemm(inner, acc)
            self.narrow = self.dice.pick(*types)
            self.gemm(inner, acc)
            self.narrow = usual

        self.loop(block, iteration)

    def recurrence(self, block):
        """An iteration loads what an earlier one has stored."""
        shape, lag = (self.m, self.k), self.dice.pick(1, 2)
        acc = self.accumulator(block, shape)

        def iteration(inner):
            step = self.step(inner)
            extents = self.bx.count, self.by.count, step.count + lag, *shape
            state = self.tensor("Out", extents, self.narrow, self.low, self.high)
            a = self.new(inner, "a", shape, self.narrow, "shared")
            inner.add(f"T.copy({state}[bx, by, {step.text}, 0, 0], {a.written()})")
            self.gemm(inner, acc, a)
            result = self.new(inner, "next", shape, self.narrow, self.dice.pick("fragment", "shared"))
            inner.add(f"T.copy({self.derive(inner, acc, result).read()}, {state}[bx, by, {step.text} + {lag}, 0, 0])")

        self.loop(block, iteration)

    def gated(self, block):
        first, second = (self.accumulator(block, (self.m, self.n)) for _ in range(2))

        def iteration(inner):
            a = self.load(
                inner, self.new(inner, "a", (self.m, self.k), self.narrow, "shared"), (self.by, self.step(inner))
            )
            self.gemm(inner, first, a)
            self.gemm(inner, self.dice.pick(second, second, first), a if self.dice.chance(70) else None)

        self.loop(block, iteration)
        if self.dice.chance(50):
            self.each(block, first.shape, f"{first}[i, j] += {self.small(self.element(second, first.shape))}")

    def fresh_product(self, block, outside):
        """A new accumulator, which is started in one of the three usual ways."""
        start = self.dice.pick("keyword", "clear", "mask")
        acc = self.accumulator(block, (self.m, self.n), start == "clear")
        if start == "mask":
            self.each(block, acc.shape, f"{acc}[i, j] = T.if_then_else({self.limit(block, acc.shape)}, 0, 5)")
        return self.gemm(block, acc, clear=str(start == "keyword"), outside=outside)

    def promoted(self, block):
        total = self.accumulator(block, (self.m, self.n))

        def iteration(inner):
            part = self.fresh_product(inner, 10).read()
            self.each(inner, part.shape, f"{total.written()}[i, j] += {part}[i, j] * {self.factor(inner, part.shape)}")

        self.loop(block, iteration)

    def stream(self, block):
        """Each iteration's result leaves at once."""
        self.loop(block, lambda inner: self.store(inner, self.fresh_product(inner, 60)))

    def chain(self, block):
        """As in attention: one GEMM's result is the next one's left operand, and rows keep running statistics."""
        dice, m = self.dice, self.m
        acc = self.accumulator(block, (m, dice.pick(self.k, self.n)))
        has_rows = dice.chance(60) and self.wide != "float16"
        if has_rows:
            total = self.new(block, "total", (m,), self.wide, "fragment", False)
            block.add(f"T.fill({total.written()}, 1)")
        if is_lazy := has_rows and self.k == 32:
            stale = self.new(block, "stale", (m,), self.wide, "fragment", False)
            block.add(f"T.fill({stale.written()}, 0)")

        def iteration(inner):
            score = self.fresh_product(inner, 80)
            if dice.chance(30):
                self.change(inner, score)
            if has_rows:
                peak, sign, row = (
                    self.new(inner, x, (m,), self.wide, "fragment", False) for x in ("peak", "sign", "row")
                )
                inner.add(f"T.reduce_max({score}, {peak.read()}, dim=1)")
                if is_lazy:
                    raised = f"T.if_then_else({peak}[i] > {stale.read()}[i] + 9, {peak}[i], {stale}[i])"
                    self.each(inner, (m,), f"{stale.written()}[i] = {raised}")
                    peak = stale
                other = -1 if self.low else 0
                self.each(inner, (m,), f"{sign.read()}[i] = T.if_then_else(T.int32({peak}[i]) % 29 == 0, {other}, 1)")
                self.each(inner, score.shape, f"{score}[i, j] = {self.small(f'{score}[i, j] - {peak}[i]')}")
                inner.add(f"T.reduce_sum({score}, {row.read()}, dim=1)")
                self.each(inner, (m,), f"{total.written()}[i] = {total}[i] * {sign}[i] + {row}[i]")
            weight = self.new(inner, "weight", score.shape, self.narrow, dice.pick("fragment", "fragment", "shared"))
            self.derive(inner, score, weight)
            if self.narrow == self.wide and dice.chance(50):  # an accumulator serves as an operand itself
                inner.add(f"T.copy({weight.read()}, {score})")
                weight = score
            if has_rows:
                self.each(inner, acc.shape, f"{acc}[i, j] *= {sign}[i]")
            self.gemm(inner, acc, weight)
            if dice.chance(15):  # as in its backward pass
                third = self.accumulator(inner, (score.shape[0], self.k), False)
                self.store(inner, self.gemm(inner, third, weight, "True"))

        self.loop(block, iteration)


def program(below):
    """A module's source. It defines `main`, and the ARGUMENTS, OPTIONS and SIMULATION with which to run that.

    Its tensors lie SKEW bytes past an aligned address. An argument given as a dict is a view of another. The module may
    name the only TARGET that it suits, and say that its call MAY_BE_REFUSED since two arguments overlap.
    """
    return Writer(Dice(below)).program()
