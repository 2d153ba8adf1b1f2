"""Programs that share memory: between blocks through flags, between arguments, and between roles of their own."""

from tests.fuzz.draft import ZERO, Block, Dice, Index
from tests.fuzz.oddities import TX
from tests.fuzz.programs import Writer
from tests.fuzz.trial import BY_HAND

SLABS = 4  # boxes of rows that each block has in an aliased tensor


class _Sharing(Writer):
    """Its blocks run as the grid numbers them, and no thread ends early."""

    has_plain_grid = True

    def jump(self, block):
        if block.counters and not block.counters[-1].text.startswith("turn"):
            block.add(f"if {self.condition(block)}:", f"    {self.dice.pick('continue', 'break')}")

    def turns(self, block, write):
        """A loop that every block and role runs to its end."""
        name, count = self.name("turn"), self.dice.pick(3, 1, 2, 4)
        inner = Block(block, Index(name, count))
        write(inner)
        self.close(inner)
        block.nest(f"for {name} in T.Pipelined({count}, num_stages={self.dice.pick(2, 3, 0, 1)}):", inner)

    def small_tile(self, block, shape):
        """Holds something that the block has computed, or else loaded."""
        tile = self.new(block, "tile", shape, self.narrow, self.dice.pick("fragment", "shared"))
        sources = [source for source in block.visible() if len(source.shape) == 2]
        if sources:
            return self.derive(block, self.dice.pick(*sources), tile).read()
        return self.load(block, tile, (self.by, self.bx)).read()


class FlagWriter(_Sharing):
    """Each block waits for what the one before it along x has stored, and passes something on."""

    def begin(self, body):
        dice = self.dice
        self.bx = Index("bx", dice.pick(2, 3))
        acc = self.accumulator(body, (self.m, self.n))
        shape = dice.pick((self.m, self.k), (self.m, self.n))
        slots = self.bx.count + 1, self.by.count, 4
        box = self.tensor("Out", (*slots, *shape), self.narrow, self.low, self.high)
        flag = self.tensor("Flag", slots, "int32", 0, 0)
        waits_in_loop, signals_in_loop = dice.chance(60), dice.chance(50)

        def receive(block, slot):
            a = self.new(block, "a", shape, self.narrow, dice.pick("shared", "shared", "fragment"))
            block.add(f"T.copy({box}[bx, by, {slot}, :{shape[0]}, :{shape[1]}], {a.written()})")
            self.gemm(block, acc, a)

        def send(block, slot):
            value = acc.read() if shape == acc.shape and dice.chance(50) else self.small_tile(block, shape)
            place = f"{box}[bx + 1, by, {slot}, "
            if value is acc:
                self.each(block, shape, f"{place}i, j] = {self.small(f'{acc}[i, j]')}")
            else:
                block.add(f"T.copy({value}, {place}:{shape[0]}, :{shape[1]}])")
            self.release(block, f"{flag}[bx + 1, by, {slot}]")

        def iteration(block):
            turn = block.counters[-1].text
            if waits_in_loop:
                self.acquire(block, f"{flag}[bx, by, {turn}]")
            receive(block, turn if waits_in_loop else "0")
            self.some(block, 30)
            if signals_in_loop:
                send(block, turn)

        if not waits_in_loop:
            self.acquire(body, f"{flag}[bx, by, 0]")
        self.turns(body, iteration)
        if not signals_in_loop:  # so that nothing but the acquire says that the loop's source changes
            for slot in range(4 if waits_in_loop else 1):
                send(body, slot)

    def acquire(self, block, flag):
        dice = self.dice
        read = dice.pick(
            f'T.atomic_load({flag}, memory_order="acquire")',
            f"T.atomic_load({flag})",
            f'T.atomic_add({flag}, 0, memory_order="acq_rel", return_prev=True)',
        )
        loop = dice.pick(
            [f"while {read} == 0:", "    pass"],
            [f"for {self.name('attempt')} in T.serial(1 << 30):", f"    if {read} != 0:", "        break"],
        )
        who = dice.pick("", f" and {TX} == 0", f" and {TX} == {self.threads - 1}")
        block.add(f"if bx > 0{who}:", *(f"    {line}" for line in loop))
        if dice.chance(50):
            block.add("T.sync_threads()")

    def release(self, block, flag):
        dice = self.dice
        if dice.chance(50):
            block.add("T.sync_threads()")
        signal = dice.pick(f"T.atomic_store({flag}, 1)", f'T.atomic_add({flag}, 1, memory_order="release")')
        block.add(f"if {TX} == {dice.pick(0, self.threads - 1)}:", f"    {signal}")


class AliasWriter(_Sharing):
    """Two of its tensors are one, or lie a few rows apart. Each block keeps to its own rows of them."""

    def begin(self, body):
        dice = self.dice
        self.width, self.height = max(self.n, self.k), max(self.m, self.n, self.k)
        shift, rows = dice.pick(0, 0, 1, 8, self.height), self.bx.count * self.by.count * (SLABS + 1) * self.height
        self.sides = [self.tensor("Out", (rows, self.width), self.narrow, self.low, self.high), self.name("Alias")]
        self.parameters.append(f'{self.sides[1]}: T.Tensor(({rows - shift}, {self.width}), "{self.narrow}")')
        self.arguments[self.sides[1]] = {"of": self.sides[0], "first_row": shift}
        self.is_declared = dice.chance(70)
        if self.is_declared:
            self.declarations.append(f"T.annotate_restrict_buffers({', '.join(self.sides)})")
        else:
            self.settings["MAY_BE_REFUSED"] = True
        self.pattern(body)
        self.aliased_store(body, self.small_tile(body, (self.m, self.n)))
        self.budget += 2

    def corner(self, block, side=None):
        slab = self.dice.pick(self.step(block), ZERO, Index("1", 2), Index(f"({self.step(block).text} + 1)", 8))
        first = f"((bx * {self.by.count} + by) * {SLABS + 1} + {slab.text} % {SLABS}) * {self.height}"
        return side or self.dice.pick(*self.sides), first

    def box(self, block, shape, side=None):
        tensor, row = self.corner(block, side)
        return f"{tensor}[{row} : {row} + {shape[0]}, :{shape[1]}]"

    def fits(self, tile):
        return len(tile.shape) == 2 and tile.shape[0] <= self.height and tile.shape[1] <= self.width

    def load(self, block, tile, along):
        if not self.fits(tile) or not self.dice.chance(50):
            return super().load(block, tile, along)
        block.add(f"T.copy({self.box(block, tile.shape)}, {tile})")
        return tile.written()

    def factor(self, block, shape):
        if shape[1] > self.width or not self.dice.chance(50):
            return super().factor(block, shape)
        tensor, row = self.corner(block)
        return f"T.int32({tensor}[{row}, j])"

    def fresh_product(self, block, outside):
        if not self.dice.chance(60):
            return super().fresh_product(block, outside)
        acc, (tensor, row) = self.accumulator(block, (self.m, self.n), False), self.corner(block)
        self.each(block, acc.shape, f"{acc}[i, j] = T.if_then_else(T.int32({tensor}[{row}, j]) > 0, 0.0, 5.0)")
        block.add(f"T.fill({self.dice.pick(*self.sides)}[{row}, :{self.n}], {self.dice.pick(0, 1)})")
        return self.gemm(block, acc, outside=outside)

    def gemm(self, block, *args, **keywords):
        acc = super().gemm(block, *args, **keywords)
        if self.fits(acc) and self.dice.chance(30):
            self.aliased_store(block, acc)
        return acc

    def store(self, block, tile):
        if self.fits(tile) and self.dice.chance(40):
            self.aliased_store(block, tile)
        super().store(block, tile)

    def aliased_store(self, block, tile):
        form = self.dice.pick("copy", "loop", "move")
        if form == "move":
            source, target = self.dice.pick(self.sides, self.sides[::-1])
            block.add(f"T.copy({self.box(block, tile.shape, source)}, {self.box(block, tile.shape, target)})")
        elif form == "copy" and tile.is_small:
            block.add(f"T.copy({tile.read()}, {self.box(block, tile.shape)})")
        else:
            tensor, row = self.corner(block)
            self.each(block, tile.shape, f"{tensor}[{row} + i, j] = {self.small(f'{tile.read()}[i, j]')}")


class RoleWriter(_Sharing):
    """One warpgroup passes tiles to another, behind barriers of the program's own. Neither orders its own tile ops."""

    def kernel_kind(self, dice):
        narrow, wide, *_ = super().kernel_kind(dice)
        self.issues_wgmmas = narrow in ("float16", "bfloat16") and wide == "float32" and dice.chance(60)
        rows = 64 if self.issues_wgmmas else dice.pick(64, 32, 16)
        return narrow, wide, 256, rows, dice.pick(32, 64, 16), dice.pick(32, 64)

    def options(self):
        options = super().options()
        if self.style == "bare" or self.dice.chance(50):
            options["pass_configs"]["tl.disable_thread_storage_sync"] = True
        if self.issues_wgmmas:
            options["pass_configs"].pop("tilec.wgmma", None)
        return options

    def barrier(self, block, _):
        """The roles must run equally many."""

    def begin(self, body):
        dice, shape = self.dice, (self.m, self.k)
        self.style = dice.pick("bare", "bare", "named", "mbarrier")
        box = self.tile(Block(), "box", shape, self.narrow, "shared").written()
        if self.style == "mbarrier":
            self.declarations.append(f"full, empty = T.alloc_barrier(128), T.alloc_barrier(128){BY_HAND}")
        turn = Index(self.name("turn"), dice.pick(2, 1, 3))
        iteration = Block(body, turn)
        signal_full, await_full, signal_empty, await_empty = (line + BY_HAND for line in self.hand_overs(turn.text))

        writer = Block(iteration, hides_fragments=True)
        self.anything(writer)
        writer.add(f"T.copy({self.small_tile(writer, shape)}, {box})", signal_full)
        self.close(writer)
        writer.add(await_empty)

        self._outputs, self.budget = [], self.budget + 1
        reader = Block(iteration, hides_fragments=True)
        acc = self.accumulator(reader, (self.m, self.n))
        reader.add(await_full)
        self.by_hand(reader, acc, box) if self.issues_wgmmas else self.gemm(reader, acc, box)
        reader.add(signal_empty)
        self.some(reader, 50)
        self.close(reader)

        iteration.nest(f"if {dice.pick(f'{TX} < 128', f'{TX} >= 128')}:", writer)
        iteration.nest("else:", reader)
        body.nest(f"for {turn.text} in T.serial({turn.count}):", iteration)
        self._outputs, self.budget = [], 0

    def hand_overs(self, turn):
        if self.style == "bare":
            return ["T.sync_threads()"] * 4
        if self.style == "named":
            return [f"T.{call}({n}, 256)" for n in (1, 2) for call in ("named_barrier_arrive", "sync_threads")]
        return [
            x for bar in ("full", "empty") for x in (f"T.barrier_arrive({bar})", f"T.barrier_wait({bar}, {turn} % 2)")
        ]

    def by_hand(self, block, acc, box):
        """A loop of wgmmas, with as few waits as the program may have."""
        dice, step = self.dice, self.name("step")
        self.settings["TARGET"] = "sm_90a"
        b = self.tile(block, "b", (self.n, self.k), self.narrow, "shared", True)  # wgmma refuses most given layouts
        b = self.load(block, b, (self.bx, ZERO)).read()
        operand, inner = dice.pick("shared", "constant", "changing"), Block(block, Index(step, 3))
        a = box
        if operand != "shared":
            a = self.derive(block, box, self.new(block, "a", box.shape, self.narrow, "fragment")).read()
        if operand == "changing":
            inner.add("T.wait_wgmma(0)")
            self.load(inner, a, (self.by, inner.counters[-1])).read()
        clear = dice.pick("False", "True", f"{step} == 0")
        inner.add(f"T.wgmma_gemm({a}, {b}, {acc.written()}, transpose_B=True, clear_accum={clear})")
        if dice.chance(50):
            inner.add("T.wait_wgmma(1)")
        block.nest(f"for {step} in T.serial({dice.pick(3, self.scalar(3))}):", inner)
        block.add("T.wait_wgmma(0)")


def flag_program(below):
    return FlagWriter(Dice(below)).program()


def alias_program(below):
    return AliasWriter(Dice(below)).program()


def role_program(below):
    return RoleWriter(Dice(below)).program()
