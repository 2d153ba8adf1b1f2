"""Programs without GEMMs, for the code of one thread: narrow floats, gathers, scatters, edges and private arrays.

Every tensor has run-time rows. A statement writes a tensor of its own, in which each block has its own rows.
"""

from tests.fuzz.draft import Block, Dice, Draft

TX = "T.get_thread_binding()"


class ScalarWriter(Draft):
    def __init__(self, dice):
        super().__init__(dice)
        self.threads, self.rows = dice.pick(32, 64, 128), dice.pick(4, 8, 16, 6)
        self.columns, self.half = dice.pick(64, 128, 32, 48), dice.pick("float16", "bfloat16")
        self.height = self.rows * dice.pick(2, 3) - dice.pick(0, 0, 1, 3)
        self.sizes.append("rows")

    def matrix(self, stem, dtype, low=-9, high=9, columns=None):
        name, columns = self.name(stem), columns or self.columns
        extent = self._size() if self.dice.chance(15) else columns
        self.parameters.append(f'{name}: T.Tensor((rows, {extent}), "{dtype}")')
        self.arguments[name] = (self.height, columns), dtype, low, high
        return name

    def row(self, names):
        """Often just outside the tensors."""
        dice, own = self.dice, f"bx * {self.rows} + i"
        step = dice.pick(*names.get("counters", ()), "1")
        kind = dice.pick("own", "own", "near", "gather", "gather", "divided")
        if kind == "gather":
            table = self.tensor("Ids", (3, self.rows), "int32", -1, self.height)
            return dice.pick(*names.get("rows", ()), f"{table}[{dice.pick('bx', step)}, i]")
        if kind == "divided":
            top = dice.pick(f"({own} + {step} * 5)", f"({own} - 3)", self.tensor("Ids", (1,), "int32", -9, 30) + "[0]")
            return f"{top} {dice.pick('//', '%')} {dice.pick('rows', '(bx + 2)', self.scalar(dice.pick(3, -2)))}"
        near = f"{own} + {step}", f"{own} - 1", f"rows - 1 - ({own})", f"T.min({own} + 2, rows - {dice.pick(0, 1)})"
        return own if kind == "own" else dice.pick(*near, step, "i")

    def integer(self, names):
        dice = self.dice
        dtype, each = dice.pick(("uint8", 2), ("int8", 2), ("uint8", 4), ("int32", 8), ("uint16", 4))
        low, high = {"uint8": (0, 255), "int8": (-128, 127), "uint16": (0, 65535), "int32": (-(2**31), 2**31 - 1)}[
            dtype
        ]
        tensor, bits = self.matrix("Q", dtype, low, high), 2 if (dtype, each) == ("uint8", 4) else 4
        place = dice.pick(f"j % {each}", f"j % {each}", f"({each - 1} - j % {each})")
        field = f"((T.int32({tensor}[{self.row(names)}, j // {each}]) >> {place} * {bits}) & {2**bits - 1})"
        whole = f'T.cast({tensor}[{self.row(names)}, j], "int8") // {dice.pick(1, 4)}'
        return dice.pick(field, f"({field} - 8)", f"(({field} ^ 8) - 8)", f"({field} * 3 + 1)", f"({whole})", "(j % 7)")

    def number(self, names, depth=2):
        """A float16 or a bfloat16, which stays far from overflow."""
        dice, half = self.dice, self.half
        if depth and dice.chance(75):
            x, y = self.number(names, depth - 1), self.number(names, depth - 1)
            wide = f"T.float32({x}) {dice.pick('+', '-', '*')} T.float32({y})"
            forms = f"{x} + {y}", f"{x} - {y}", f"{x} * T.{half}(0.3)", f"T.max({x}, {y})", f"T.min(-{x}, T.abs({y}))"
            chosen = f"{x} if {self.condition(names)} else {y}", f"{x} if {x} < {y} else T.{half}(1.5)"
            return f"({dice.pick(*forms, *chosen, f'T.min(T.max(T.{half}({wide}), T.{half}(-99)), T.{half}(99))')})"
        kind = dice.pick("element", "element", "integer", "bits", "other", "name")
        if kind == "name" and names.get("values"):
            return dice.pick(*names["values"])
        if kind == "integer":
            return f"T.{half}({self.integer(names)})"
        if kind == "bits":
            code = f"(T.uint16({self.integer(names)}) & 15)"
            bits = dice.pick(f"({code} >> 1) * T.uint16(4) + T.uint16(9)", f"{code} << 2 | {code} >> 3", f"{code} ^ 5")
            return f'T.reinterpret(T.uint16({bits}) | 0x4000, "{half}")'
        dtype = half if kind != "other" else dice.pick("float8_e4m3fn", "float8_e5m2", "float32", "float16")
        column = dice.pick("j", "j", "j", "j // 16", "j * 2", "j * 2 + 1", "0", "j + 8", "j - 1")
        return f"T.{half}({self.matrix('X', dtype, -7, 7)}[{self.row(names)}, {column}])"

    def condition(self, names):
        dice = self.dice
        ends = self.tensor("End", (self.rows,), "int32", -2, self.columns + 2)
        tests = f"j < {ends}[i]", f"{ends}[i] <= j and j < {self.columns - 3}", f"{ends}[i] > 20", "j % 3 == 0"
        return dice.pick(*tests, f"{self.row(names)} < rows", f"{self.row(names)} >= 0")

    def updates(self, block, names, place, dtype, depth=2):
        dice = self.dice
        for _ in range(dice.pick(1, 2, 3)):
            kind = dice.pick("value", "row", "if", "for", "scalar") if depth else "value"
            if kind == "row":
                table = self.tensor("Ids", (self.rows,), "int32", -1, self.height - 1)
                block.add(
                    f"{(name := self.name('row'))} = {table}[i]", *[f"T.assume({name} < rows)"][: dice.pick(0, 1)]
                )
                names = {**names, "rows": [*names.get("rows", ()), name]}
            elif kind == "value":
                block.add(f"{(name := self.name('value'))} = {self.number(names, 1)}")
                names = {**names, "values": [*names.get("values", ()), name]}
            elif kind == "scalar":
                self.declarations.append(f'{(name := self.name("kept"))} = T.alloc_local((1,), "{self.half}")')
                block.add(f"{name}[0] = {self.number(names, 0)}")
                names = {**names, "values": [*names.get("values", ()), f"{name}[0]"]}
            else:
                counter, inner = self.name("k"), Block(block)
                counters = [*names.get("counters", ()), *[counter][: kind == "for"]]
                self.updates(inner, {**names, "counters": counters}, place, dtype, depth - 1)
                loop = f"for {counter} in T.serial({dice.pick(2, 3, 'bx + 1')}):"
                block.nest(loop if kind == "for" else f"if {self.condition(names)}:", inner)
        value = self.number(names, 1)
        block.add(f"{place} = T.{dtype}({dice.pick(value, f'T.{self.half}({place}) + {value}')})")

    def elementwise(self, block, names):
        dice, loop = self.dice, Block(block)
        dtype = dice.pick(self.half, self.half, self.half, "float32", "float8_e4m3fn")
        out, scope = self.matrix("Out", dtype, 2, 2), dice.pick("global", "fragment", "fragment", "shared")
        corner, head = f"{out}[bx * {self.rows}, 0]", f"for i, j in T.Parallel({self.rows}, {self.columns}):"
        place = f"{out}[bx * {self.rows} + i, j]"
        if scope != "global":
            tile = self.tile(block, "tile", (self.rows, self.columns), dtype, scope)
            block.add(f"T.copy({corner}, {tile})")
            place = f"{tile}[i, j]"
        self.updates(loop, names, place, dtype)
        if dice.chance(20):
            loop, inner, width = Block(block), loop, dice.pick(2, 4, 8)
            inner.lines.insert(0, f"j = piece * {width} + v")
            loop.nest(f"for v in T.vectorized({width}):", inner)
            head = f"for i, piece in T.Parallel({self.rows}, {self.columns // width}):"
        block.nest(head, loop)
        if scope != "global":
            block.add(f"T.copy({tile}, {corner})")

    def scatter(self, block, names):
        dice = self.dice
        out, values = self.matrix("Out", "float32", 2, 2), self.matrix("X", "float32")
        ids, value = self.tensor("Ids", (3, self.rows), "int32", -2, self.height), f"{values}[{self.row(names)}, j]"
        lines = dice.pick([f"value = {value}", f"to = {ids}[bx, i]"], [f"to = {ids}[bx, i]", f"value = {value}"])
        add = f"T.atomic_add({out}[{dice.pick('to', f'{ids}[bx, i]')}, j], value)"
        lines += dice.pick([add], ["if to > 0:", f"    {add}"], [f"if {self.condition(names)}:", f"    {add}"])
        block.add(f"for i, j in T.Parallel({self.rows}, {self.columns}):", *(f"    {line}" for line in lines))

    def private(self, block, names):
        dice, array = self.dice, self.name("own")
        rows, columns = dice.pick(2, 4, 3), dice.pick(1, 2, 4)
        out = self.tensor("Out", (3, self.threads, rows, columns), "int32", 2, 2)
        picks = self.tensor("Pick", (self.threads,), "int32", 0, rows - 1)
        self.declarations.append(f'{array} = T.alloc_local(({rows}, {columns}), "int32")')

        def element():
            row = dice.pick(f"{picks}[{TX}]", f"({TX} + r) % {rows}", "r", f"{array}[0, 0] % {rows}")
            return f"{array}[{row}, {dice.pick('c', f'(bx + c) % {columns}')}]"

        each = f"for r, c in T.grid({rows}, {columns}):"
        block.add(each, f"    {array}[r, c] = {picks}[{TX}] + r * 5 + c")
        block.add(f"for r in T.serial({dice.pick(rows, f'{TX} % {rows + 1}')}):", f"    for c in T.serial({columns}):")
        block.add(f"        {element()} = {element()} + r + {picks}[c]")
        counts = self.tensor("In", (self.threads - dice.pick(0, 3), dice.pick(8, 4, 6)), "int32", 0, 9)
        block.add(f"for c in T.serial({dice.pick(4, 8, 6)}):", f"    if ({TX} + c) % 3 > 0:")
        block.add(f"        {array}[0, 0] = {array}[0, 0] * 2 + {counts}[{TX}, c]")
        block.add(each, f"    {out}[bx, {TX}, r, c] = {element()}")

    def program(self):
        dice, body = self.dice, Block()
        for _ in range(dice.pick(2, 3)):
            statement = dice.pick(self.elementwise, self.elementwise, self.elementwise, self.scatter, self.private)
            if dice.chance(35):
                statement(inner := Block(body), {"counters": ["step"]})
                body.nest(f"for step in T.serial({dice.pick(2, 'rows // 8', 'bx')}):", inner)
            else:
                statement(body, {})
        self.matrix("Unused", "int32")
        blocks = dice.pick(f"T.ceildiv(rows, {self.rows})", f"rows // {self.rows}")
        if self.height % self.rows == 0 and dice.chance(50):
            self.declarations.append(f"T.assume(rows % {self.rows} == 0)")
        head = f"with T.Kernel({blocks}, threads={self.threads}) as bx:"
        return self.source(head, body, {"OPTIONS": {}, "SIMULATION": {}, "SKEW": 0})


def scalar_program(below):
    return ScalarWriter(Dice(below)).program()
