"""Statements that move and change tiles. Every value is an integer, so that sums are exact in any order."""

from tests.fuzz.draft import ZERO, Draft, Index
from tilec import DataType

SIGNED = (
    "float16",
    "float32",
    "bfloat16",
    "int32",
    "int8",
    "int16",
    "int64",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
)
UNSIGNED = ("uint8", "uint16", "uint32", "uint64", "int32")
TABLE = 16  # entries in the table of run-time choices


class Tiles(Draft):
    """Small values lie from `low` to `high`. Operands of GEMMs have the type `narrow`, and sums `wide`."""

    def __init__(self, dice, narrow, wide, threads, grid):
        super().__init__(dice)
        self.narrow, self.wide, self.threads = narrow, wide, threads
        self.bx, self.by = Index("bx", grid[0]), Index("by", grid[1])
        self.high = 1 if wide == "float16" or narrow.startswith("float8") else 3  # their sums have few bits
        self.low, self.types = (0, UNSIGNED) if narrow == "uint8" else (-self.high, SIGNED)
        self._table, self._outputs, self._inputs, self._stagings = None, [], [], []

    def small(self, value):
        return f"T.int32({value}) % {self.high - self.low + 1}" + f" - {-self.low}" * (self.low < 0)

    def table(self, size, high):
        """Random integers, which a block may first copy to shared memory."""
        tensor = self.tensor("Table", (size,), "int32", 0, high)
        if not self.dice.chance(35):
            return tensor
        name = self.name("table")
        self.declarations += f'{name} = T.alloc_shared(({size},), "int32")', f"T.copy({tensor}[:{size}], {name})"
        return name

    def carried(self, block):
        """A variable that moves on whenever this line is reached."""
        if block.is_partial:
            return self.looked_up(block)
        self.declarations.append(f'{(name := self.name("cursor"))} = T.alloc_var("int32", init=1)')
        block.add(f"{name} = ({name} + {self.dice.pick('1', self.looked_up(block).text)}) % 4")
        return Index(name, 4)

    def looked_up(self, block):
        self._table = self._table or self.table(TABLE, 3)
        terms = [self.dice.pick("bx", "by * 3", "bx + by * 4", "5"), *(counter.text for counter in block.counters[-1:])]
        return Index(f"{self._table}[({' + '.join(terms)}) % {TABLE}]", 4)

    def own_result(self, block, is_named=True):
        """A number from 0 to 2 that only the block's own threads know."""
        tiles = [tile for tile in block.visible() if tile.scope == "shared" or self.dice.chance(40)]
        if not tiles:
            return self.looked_up(block)
        tile = self.dice.pick(*tiles)
        corner = ", ".join(str(self.dice.pick(0, extent - 1)) for extent in tile.shape)
        value = f"(T.int32({tile}[{corner}]) % 3)"
        if not is_named:
            return Index(value, 3)
        block.add(f"{(name := self.name('own'))} = {value}")
        return Index(name, 3)

    def index(self, block, usual):
        if not self.dice.wild(2, "addresses"):
            return usual
        others = [ZERO, self.bx, self.by, *block.counters, Index(f"({usual.count - 1} - {usual.text})", usual.count)]
        others.append(Index(f"({usual.text} // 2)", usual.count))
        choice = self.dice.pick(*others, self.looked_up, self.looked_up, self.carried, self.own_result)
        return choice(block) if callable(choice) else choice

    def ragged(self, extent, dtype, is_last):
        """Rows mostly stay whole vectors, as TMA needs."""
        step = 16 // DataType(dtype).bytes if is_last and not self.dice.wild() else 1
        cut = self.dice.pick(0, 0, 1, 3, 21) * step
        return extent - cut if cut < extent else extent

    def new(self, block, stem, shape, dtype, scope, is_small=True):
        tile = self.tile(block, stem, shape, dtype, scope, is_small)
        may_be_given = len(shape) == 2 and not (block.is_partial and scope == "fragment")
        if may_be_given and self.dice.wild(0.5, "layouts") and (layout := self._layout(tile)):
            self.declarations.append(f"T.annotate_layout({{{tile}: {layout}}})")
        return tile

    def _layout(self, tile):
        (rows, columns), threads = tile.shape, self.threads
        if tile.scope == "shared":
            places = "(j, i)", f"i * {columns + 1} + j", f"i * {columns + 8} + j", f"(i, (j + i) % {columns})"
            made = [f"layout.make_{kind}_layout({tile})" for kind in ("linear", "swizzled", "wgmma_swizzled")]
            return self.dice.pick(*made, *(f"T.Layout({tile.shape}, lambda i, j: {place})" for place in places))
        if rows * columns % threads:
            return None
        flat, each = self.dice.pick(f"(i * {columns} + j)", f"(j * {rows} + i)"), rows * columns // threads
        place = self.dice.pick(f"{flat} % {threads}, {flat} // {threads}", f"{flat} // {each}, {flat} % {each}")
        return f"T.Fragment({tile.shape}, lambda i, j: ({place}))"

    def load(self, block, tile, along):
        """Fills a tile from a new tensor. `along` says which box of it, for each dimension."""
        dice, (rows, columns) = self.dice, tile.shape
        down, across = (self.index(block, usual) for usual in along)
        dtype = dice.pick(*self.types) if dice.wild(0.5) else tile.dtype
        top, left = dice.usually(0, 3, 8), dice.usually(0, 16, 16, 4, 1)
        shape = [self.ragged(down.count * rows, dtype, False), self.ragged(across.count * columns, dtype, True)]
        layer = [self.index(block, dice.pick(self.bx, self.by, *block.counters))] if dice.chance(15) else []
        if not layer and dice.chance(10):  # as a head's rows lie among those of the others
            tensor = self.tensor("In", (shape[0], 2, shape[1]), dtype, self.low, self.high)
            box = f"{down.times(rows, top)} : {down.times(rows, top + rows)}, bx % 2, "
            block.add(f"T.copy({tensor}[{box}{across.times(columns)} : {across.times(columns, columns)}], {tile})")
            return tile.written()
        if not layer and dice.wild(0.3, "loads"):
            tensor = self._through_pointer(shape, dtype) if dice.chance(50) else self._strided(shape, dtype)
        elif not layer and self._inputs and dice.chance(8):
            tensor = dice.pick(*self._inputs)
        else:
            tensor = self.tensor("In", [*(at.count for at in layer), *shape], dtype, self.low, self.high)
            self._inputs += [tensor] * (not layer and dtype == self.narrow)
            if dice.wild(0.2):
                self.declarations.append(f"T.annotate_safe_value({{{tensor}: 1}})")
        ahead, row, column = "".join(f"{at.text}, " for at in layer), down.times(rows, top), across.times(columns, left)
        form = dice.usually(
            "point", "loop", "halves", "halves", "gather", "plain", "shifted", "some rows", "hinted", theme="loads"
        )
        if form == "halves" and rows > 1:
            half = dice.pick(rows // 2, min(8, rows - 1))
            block.add(f"T.copy({tensor}[{ahead}{row}, {column}], {tile}[:{half}, :])")
            block.add(f"T.copy({tensor}[{ahead}{row} + {half}, {column}], {tile}[{half}:, :])")
        elif form == "some rows":
            block.add(f"{(count := self.name('rows'))} = T.min({self.looked_up(block).times(rows // 2 + 1)}, {rows})")
            block.add(f"T.clear({tile})")
            self.each(block, (count, columns), f"{tile}[i, j] = {tensor}[{ahead}{row} + i, {column} + j]")
        elif form == "hinted":
            hint = dice.pick("coalesced_width=2", "coalesced_width=8", 'eviction_policy="evict_last"')
            block.add(f"T.copy({tensor}[{ahead}{row}, {column}], {tile}, {hint})")
        elif form in ("loop", "gather"):
            i = "i" if form == "loop" else f"{self.table(rows, rows)}[i]"
            self.each(block, tile.shape, f"{tile}[i, j] = {tensor}[{ahead}{row} + {i}, {column} + j]")
        else:
            row += " + bx * 8 - 8" * (form == "shifted" and self.bx.count > 1)
            block.add(f"T.copy({tensor}[{ahead}{row}, {column}], {tile}{', disable_tma=True' * (form == 'plain')})")
        return tile.written()

    def _through_pointer(self, shape, dtype):
        tensor, name = self.tensor("In", shape, dtype, self.low, self.high), self.name("pointed")
        self.declarations.append(f'{name} = T.make_tensor({tensor}.data, {tuple(shape)}, "{dtype}")')
        return name

    def _strided(self, shape, dtype):
        (rows, columns), name = shape, self.name("strided")
        tensor = self.tensor("In", (rows * (columns + 16) * 2,), dtype, self.low, self.high)
        strides = self.dice.pick((columns + 16, 1), (1, rows), (columns * 2, 2), (0, 1))
        self.declarations.append(f'{name} = T.make_tensor({tensor}.data, {tuple(shape)}, "{dtype}", {strides})')
        return name

    def each(self, block, shape, *lines):
        head = f"for {', '.join('ij'[: len(shape)])} in T.Parallel({', '.join(map(str, shape))}):"
        block.add(head, *(f"    {line}" for line in lines))

    def element(self, tile, shape):
        """One for each iteration of a loop over `shape`: often its own, and else some other thread's."""

        def position(name, reach, extent):
            if self.dice.wild(2, "elements"):
                others = f"({name} + 1)", f"({name} ^ 1)", f"({name} // 2)", f"({reach - 1} - {name})", f"({name} + 8)"
                return f"{self.dice.pick(*others)} % {extent}"
            return name if reach <= extent else f"{name} % {extent}"

        loops = list(zip("ij", shape, strict=False))
        if len(tile.shape) == 1:
            loops = [self.dice.pick(*([loop for loop in loops if loop[1] == tile.shape[0]] or loops))]
        elif len(loops) == 1:
            loops *= 2
        elif tile.shape != shape and (tile.shape == shape[::-1] or self.dice.wild()):
            loops.reverse()
        indices = (position(*loop, extent) for loop, extent in zip(loops, tile.shape, strict=True))
        return f"{tile.read()}[{', '.join(indices)}]"

    def derive(self, block, source, result):
        """Gives every element of a small tile a value."""
        if source.is_small and source.shape == result.shape and self.dice.chance(60):
            block.add(f"T.copy({source.read()}, {result})")
        elif source.is_small and source.shape == result.shape[::-1] and self.dice.chance(50):
            block.add(f"T.transpose({source.read()}, {result})")
        else:
            value = self.small(self.element(source, result.shape))
            self.each(block, result.shape, f"{result}[{', '.join('ij'[: len(result.shape)])}] = {value}")
        return result.written()

    def factor(self, block, shape):
        """A small value from global memory, as a GEMM's scales or a bias are."""
        step = self.index(block, block.counters[-1] if block.counters else self.bx)
        if self.dice.chance(30):  # by way of a tile
            dim, scope = self.dice.pick(0, 1), self.dice.pick("shared", "fragment")
            tensor = self.tensor("Scale", (step.count, shape[dim]), self.wide, self.low, self.high)
            vector = self.new(block, "scale", (shape[dim],), self.wide, scope)
            block.add(f"T.copy({tensor}[{step.text}, :{shape[dim]}], {vector.written().read()})")
            return f"{vector}[{'ij'[dim]}]"
        forms = (step.text, (step.count,)), (f"i, {step.text}", (shape[0], step.count)), ("j", shape[1:])
        at, extents = self.dice.pick(*forms, (f"{step.text}, j // 32", (step.count, 4)))
        return f"{self.tensor('Scale', extents, self.wide, self.low, self.high)}[{at}]"

    def formula(self, block, depth=3):
        """Integer arithmetic on i, j and what the block knows. It cannot overflow 32 bits."""
        dice = self.dice
        if not depth or dice.chance(15):
            return dice.pick("i", "j", "j", "bx", "(by - 1)", "(j - 20)", *(at.text for at in block.counters))
        x, n = self.formula(block, depth - 1), dice.pick(2, 3, 4, 7, 16, -3, -4)
        kind = dice.pick("constant", "constant", "pair", "pair", "divisor", "type")
        if kind == "constant":
            forms = f"{x} * {n}", f"{x} // {n}", f"{x} % {n}", f"{x} >> 2", f"{x} & {n}", f"T.truncdiv({x}, {n})"
        elif kind == "divisor":
            forms = (f"{x} {dice.pick('//', '%')} {self.scalar(dice.pick(n, 1))}",)
        elif kind == "type":
            forms = (f'T.int32(T.cast({x}, "{dice.pick("int8", "uint8", "int16", "int64", "uint16")}") * 3 // 2)',)
        else:
            y = self.formula(block, depth - 1)
            forms = f"{x} + {y}", f"{x} - {y}", f"{x} ^ {y}", f"T.min({x}, {y})", f"{x} if {y} < {n} else 1"
        return f"({dice.pick(*forms)})"

    def limit(self, block, shape):
        """A condition on i and j that keeps all, some or none of a tile, from iteration to iteration."""
        rows, columns = shape
        step = block.counters[-1] if block.counters else self.bx
        if self.dice.chance(20):
            return f"{self.formula(block, 2)} <= {self.formula(block, 2)}"
        return self.dice.pick(
            f"{self.by.times(rows)} + i >= {step.times(columns)} + j",
            f"{step.times(columns)} + j < {step.count * columns - 5}",
            f"i + {columns} > j + {step.times(17)}",
            f"j + {step.times(columns)} <= {columns * 2 - 2} and i < {rows} - bx",
            "(i + j) % 3 != 0",
        )

    def change(self, block, tile):
        dice, own = self.dice, f"{tile}[i, j]"
        others = [other for other in block.visible() if other is not tile]
        kind = dice.pick(
            "add", "formula", "formula", "mask", "mask", "factor", "mix", "mix", "part", "fill", "slice", "thread"
        )
        shape = tuple(dice.pick(n, min(n, 5), -(-n // 2)) for n in tile.shape) if dice.wild() else tile.shape
        if kind == "mask":
            keeps = self.limit(block, shape)
            forms = [f"{own} = T.if_then_else({keeps}, {own}, 1)"], [f"if not ({keeps}):", f"    {own} = 0"]
            self.each(block, shape, *dice.pick(*forms))
        elif kind in ("part", "fill"):
            part = f"[{tile.shape[0] // 2}:, :{-(-tile.shape[1] // 2)}]" * (kind == "part")
            block.add(f"T.fill({tile}{part}, {dice.pick(0, 1)})")
        elif kind == "slice" and (sources := [x for x in (*others, tile) if x.is_small and len(x.shape) == 2]):
            source = dice.pick(*sources).read()
            rows, columns = (dice.pick(n, -(-n // 2)) for n in map(min, source.shape, tile.shape))
            corner = f"{source.shape[0] - rows}:, {source.shape[1] - columns}:"
            block.add(f"T.copy({source}[{corner}], {tile}[:{rows}, :{columns}])")
        elif kind == "thread" and tile.scope == "shared" and not block.is_partial:
            (rows, columns), tx = tile.shape, "T.get_thread_binding()"
            block.add(f"if {tx} < {dice.pick(1, min(rows * columns, 40), min(rows * columns, 128))}:")
            block.add(f"    {tile}[{tx} % {rows}, {tx} // {rows}] = {self.small(tx)}")
        else:
            if kind == "factor":
                term = self.factor(block, shape)
            elif kind == "formula":
                term = self.small(self.formula(block))
            else:
                term = self.small(self.element(dice.pick(*others), shape)) if kind == "mix" and others else "1"
            value = self.small(f"T.int32({own}) + {term}") if tile.is_small else f"{own} + ({term})"
            self.each(block, shape, f"{own} = {value}")
        tile.written()

    def reduce(self, block, tile):
        dice, dim = self.dice, self.dice.pick(1, 1, 0)
        kinds = ["max", "min", "absmax"] + ["sum", "sum", "abssum"] * tile.is_small
        if not tile.is_small and self.wide != "float16":
            kinds.append("sum")
        dtype, shape = "float32" if self.wide == "float16" else self.wide, (tile.shape[1 - dim],)
        earlier = [x for x in block.visible() if (x.shape, x.dtype, x.is_small) == (shape, dtype, False)]
        if earlier and dice.chance(50):
            out, clear = dice.pick(*earlier), dice.pick(False, True)
        else:
            out, clear = (
                self.new(block, "row", shape, dtype, dice.usually("fragment", "shared", theme="elements"), False),
                True,
            )
        block.add(f"T.reduce_{dice.pick(*kinds)}({tile.read()}, {out.written()}, dim={dim}, clear={clear})")
        return out

    def scan(self, block, tile):
        out = self.new(block, "scan", tile.shape, "int32", self.dice.pick("shared", "fragment"))
        self.derive(block, tile, out).is_small = False
        name, dim, reverse = self.dice.pick("cumsum", "cummax"), self.dice.pick(1, 0), self.dice.pick(False, True)
        block.add(f"T.{name}({out}, dim={dim}, reverse={reverse})")

    def store(self, block, tile):
        """Each block has its own box of a tensor, unless the store is atomic."""
        dice = self.dice
        if len(tile.shape) == 1:
            at = self.bx, self.by, *block.counters
            tensor = self.tensor("Out", [*(x.count for x in at), *tile.shape], tile.dtype, 2, 2)
            block.add(f"T.copy({tile.read()}, {tensor}[{', '.join(x.text for x in at)}, :{tile.shape[0]}])")
        elif dice.chance(45 if block.counters else 18):
            self._combine(block, tile)
        else:
            self._write(block, tile)

    def _box(self, block, tile, dtype, down, across, layers):
        (rows, columns), gap = tile.shape, self.dice.usually(0, 8, 3, theme="stores")
        shape = self.ragged(down.count * (rows + gap), dtype, False), self.ragged(across.count * columns, dtype, True)
        tensor = self.tensor("Out", [*(at.count for at in layers), *shape], dtype, 2, 2)
        row = down.times(rows + gap)
        if gap and block.counters:  # boxes of different iterations overlap in part
            row += f" + {block.counters[-1].text} % 2 * {gap}"
        return f"{tensor}[{''.join(f'{at.text}, ' for at in layers)}", row, across.times(columns)

    def _combine(self, block, tile):
        dice = self.dice
        narrow = ["float16", "bfloat16"] * (tile.is_small and self.low < 0 and block.iterations <= 8)
        dtype = dice.pick("float32" if self.wide == "float16" else self.wide, "float32", "int32", *narrow)
        down, across = (dice.pick(usual, ZERO, *block.counters) for usual in (self.by, self.bx))
        tensor, row, column = self._box(block, tile, dtype, down, across, ())
        name = dice.usually("add", "max", "min") if dtype == "int32" else "add"
        if dice.chance(40):
            self.each(block, tile.shape, f"T.atomic_{name}({tensor}{row} + i, {column} + j], {tile.read()}[i, j])")
        else:
            block.add(f"T.atomic_{name}({tensor}{row}, {column}], {self._staged(block, tile, dtype, 30)})")

    def _staged(self, block, tile, dtype, percent):
        if tile.read().scope == "fragment" and self.dice.chance(percent):
            dtype = self.dice.usually(dtype, tile.dtype, "float32")
            earlier = [x for x in self._stagings if (x.shape, x.dtype) == (tile.shape, dtype) and not block.is_partial]
            staging = earlier[0] if earlier else self.new(block, "staging", tile.shape, dtype, "shared", tile.is_small)
            self._stagings += [staging] * (not block.is_partial)
            block.add(f"T.copy({tile}, {staging})")
            return staging
        return tile

    def _write(self, block, tile):
        dice = self.dice
        dtype = dice.pick(tile.dtype, *(self.types if tile.is_small else ("float16", "bfloat16", "float32")))
        earlier = [(old, box) for shape, old, box in self._outputs if shape == tile.shape]
        if earlier and dice.wild(1, "stores"):
            dtype, box = dice.pick(*earlier)
        else:
            layers = block.counters if dice.chance(60) else ()
            layers = [self.looked_up(block)] if dice.wild(0.5, "addresses") else layers
            box = self._box(block, tile, dtype, self.by, self.bx, layers)
            self._outputs += [(tile.shape, dtype, box)] * (not block.counters and dtype in ("float32", "float16"))
        tensor, row, column = box
        place, form = f"{tensor}{row} + i, {column} + j]", dice.pick("copy", "copy", "copy", "loop", "cut", "cut")
        value = f"{tile.read()}[i, j]"
        if form != "copy" and not tile.is_small and dice.chance(40):
            value = dice.pick(f"T.max({value}, 0)", f"{value} + {self.factor(block, tile.shape)}")
        if form == "copy" and min(tile.shape) > 1 and dice.chance(15):
            rows, columns = dice.pick((0, tile.shape[1] // 2), (tile.shape[0] // 2, 0))
            source = self._staged(block, tile, dtype, 50)
            block.add(f"T.copy({source}[{rows}:, {columns}:], {tensor}{row} + {rows}, {column} + {columns}])")
            block.add(f"T.copy({source}[:{rows or ''}, :{columns or ''}], {tensor}{row}, {column}])")
        elif form == "copy":
            block.add(f"T.copy({self._staged(block, tile, dtype, 50)}, {tensor}{row}, {column}])")
        elif form == "loop":
            adds = dtype == tile.dtype and dtype in ("float32", "int32") and dice.chance(40)
            self.each(block, tile.shape, f"{place} {'+' * adds}= {value}")
        else:
            block.add(f"{(end := self.name('end'))} = {self.looked_up(block).times(tile.shape[0] // 2 + 3, 1)}")
            keeps = dice.pick(f"{row} + i < {end}", f"i <= {end}", f"{end} > i + 7")
            self.each(
                block, tile.shape, f"if {dice.usually(keeps, f'i > {end}', f'j < {end}')}:", f"    {place} = {value}"
            )
        if dice.wild(0.5, "stores"):  # what the block has just stored comes back
            echo = self.new(block, "echo", tile.shape, dtype, dice.pick("shared", "fragment"), False)
            block.add(f"T.copy({tensor}{row}, {column}], {echo})")
            tensor, row, column = self._box(block, echo, dtype, self.by, self.bx, block.counters)
            block.add(f"T.copy({echo}, {tensor}{row}, {column}])")
