"""Loops of GEMMs in the shapes that tcgen05's own schedules take: pairs, slices, shared columns and split rows."""

import textwrap

from tests.fuzz.draft import Dice
from tests.fuzz.pipelines import SMALL

ROWS, DEPTH = 1024, 32  # of the input, and of most GEMMs
FORCED = {"block_pairs": 75, "sliced_sums": 50, "persistent": 65, "rotate": 15, "multicast": 10}
FORCED |= {"share_columns": 40, "stack_halves": 40, "wide_chunks": 40, "split_rows": 60}
FORBIDDEN = {"double_sums": 15, "warp_stores": 15, "fold_clears": 15, "issuer_warp": 5, "launch_control": 15}


class Products:
    """`row` picks the rows of A and `column` those of B, so neighbours along `row` share B unless something is odd."""

    def __init__(self, dice):
        self.dice = dice
        self.threads, self.m = dice.pick(
            (128, 128), (128, 128), (256, 128), (256, 256), (256, 256), (256, 64), (128, 64), (128, 32)
        )
        self.n = dice.pick(64, 32, 64, 96, 128)
        self.dtype = dice.pick("float16", "float16", "float16", "float16", "float32", "float8_e4m3fn")
        self.gathers = dice.chance(25)
        self.each = f"for i, j in T.Parallel({self.m}, {self.n}):"
        self.before, self.body, self.after = [], [], []
        self.outputs, self.results, self.sums, self.rights = {}, [], [], []

    def new(self, stem, shape, dtype, scope="fragment"):
        self.before.append(f"{stem}{len(self.before)} = T.alloc_{scope}({shape}, '{dtype}')")
        return self.before[-1].split()[0]

    def loaded(self, shape, index, where):
        tile = self.new("tile", shape, self.dtype, "shared")
        first = f"{index} * 24 + {'k * 40' if where is self.body else 8}"
        if self.gathers and where is self.body and self.dice.chance(60):
            row = self.dice.pick("Table[(i + k) % 16] * 350 - 9", "i * 7 % 300", "Table[i // 16] * 16 + i % 16")
            value = self.dice.pick("{}", "{}", "T.if_then_else(i % 5 > k, {}, 0)").format(f"In[{first} + {row}, j]")
            where.append(f"for i, j in T.Parallel{shape}: {tile}[i, j] = {value}")
        else:
            where.append(f"T.copy(In[{first}, 0], {tile})")
        return tile

    def left(self):
        """The operand, and its K."""
        kind = self.dice.pick("loaded", "loaded", "before the loop", "computed", *["result"] * 4 * bool(self.results))
        if kind == "result":
            source, depth = self.dice.pick(*self.results[-2:]), self.n
        else:
            source, depth = (
                self.loaded((self.m, DEPTH), "row", self.before if kind == "before the loop" else self.body),
                DEPTH,
            )
            if kind != "computed":
                return source, depth
        tile = self.new("p", (self.m, depth), self.dtype, self.dice.pick(*["fragment"] * 7, "shared"))
        value = SMALL.format(f"T.float32({source}[i, j]) + row")
        self.body.append(f"for i, j in T.Parallel({self.m}, {depth}): {tile}[i, j] = {value}")
        return tile, depth

    def right(self, depth):
        """The operand, and whether it is stored [N, K]."""
        if (fitting := [x for x in self.rights if x[2] == depth]) and self.dice.chance(25):
            return self.dice.pick(*fitting)[:2]
        is_nk, index = self.dice.chance(50), self.dice.pick(*["column"] * 9, "row // 2", "row")
        self.rights.append((self.loaded((self.n, depth) if is_nk else (depth, self.n), index, self.body), is_nk, depth))
        return self.rights[-1][:2]

    def gemm(self):
        dice, (a, depth) = self.dice, self.left()
        b, is_nk = self.right(depth)
        acc, clears = self.new("acc", (self.m, self.n), "float32"), dice.chance(50)
        if not clears:
            self.before.append(f"T.fill({acc}, {dice.pick(0, 0, 1)})")
            self.sums.append(acc)
            if dice.chance(25):
                self.body.append(f"{self.each} {acc}[i, j] = {acc}[i, j] * {dice.pick(-1, 2)} + j % 2")
        self.body.append(f"T.gemm({a}, {b}, {acc}, transpose_B={is_nk}, clear_accum={clears})")
        if clears and dice.chance(40):
            self.store(acc, "k", self.body)
        elif clears or dice.chance(20):
            self.results.append(acc)

    def store(self, fragment, step, where):
        dice, dtype = self.dice, self.dice.pick("float32", "float32", "float16")
        self.outputs[name := f"Out{len(self.outputs)}"] = dtype
        if dtype == "float16" or dice.chance(30):
            other = dice.pick("In[row + i, j]", "In[0, j]", "j", *(f"{x}[i, j]" for x in self.sums))
            old, fragment = fragment, self.new("y", (self.m, self.n), "float32")
            where.append(f"{self.each} {fragment}[i, j] = T.int32({old}[i, j] + T.float32({other})) % 64")
        place = f"{name}[row, column, {step}, :, :]"
        kind = dice.pick("direct", "direct", "staged", "added")
        if kind == "staged":
            where.append(f"T.copy({fragment}, {(fragment := self.new('staged', (self.m, self.n), dtype, 'shared'))})")
        where.append(f"T.atomic_add({place}, {fragment})" if kind == "added" else f"T.copy({fragment}, {place})")

    def program(self):
        dice, count, rows, columns = (
            self.dice,
            self.dice.pick(3, 4, 1),
            self.dice.pick(2, 4, 3),
            self.dice.pick(1, 2, 3),
        )
        for _ in range(dice.pick(1, 1, 2, 2, 3, 4)):
            self.gemm()
        for acc in [x for x in self.results[-1:] if x not in self.sums]:
            self.store(acc, "k", self.body)
        for acc in self.sums:
            self.store(acc, 0, self.after)
        body, steering = self.body, dice.pick(*["column"] * 5, "row")
        if dice.chance(20):
            body = [f"if Table[k + {steering}] > 0:", *(f"    {line}" for line in body)]
        extent = dice.pick(count, count, f"T.min(Table[{steering}], {count})")
        loop = f"for k in T.Pipelined({extent}, num_stages={dice.pick(2, 2, 3, 1)}):"
        lines = [*self.before, loop, *(f"    {line}" for line in body), *self.after]
        arguments = {"In": ((ROWS, 128), self.dtype, -1, 1), "Table": ((16,), "int32", 0, 3)}
        arguments |= {x: ((rows, columns, count, self.m, self.n), dtype, 0, 3) for x, dtype in self.outputs.items()}
        parameters = ", ".join(f"{x}: T.Tensor({shape}, '{dtype}')" for x, (shape, dtype, *_) in arguments.items())
        configs = {f"tilec.{name}": True for name, percent in FORCED.items() if dice.chance(percent)}
        configs |= {f"tilec.{name}": False for name, percent in FORBIDDEN.items() if dice.chance(percent)}
        simulation = {"order": dice.pick("late", "early", "random"), "resident_blocks": dice.pick(2, 1, 4)}
        grid, indices = dice.pick((f"{rows}, {columns}", "row, column"), (f"{columns}, {rows}", "column, row"))
        return (
            f"import tilec.language as T\nTARGET = 'sm_100a'\nARGUMENTS = {arguments}\n"
            f"OPTIONS = {{'pass_configs': {configs}}}\nSIMULATION = {simulation}\nSKEW = 0\n"
            f"@T.prim_func\ndef main({parameters}):\n"
            f"    with T.Kernel({grid}, threads={self.threads}) as ({indices}):\n"
            + textwrap.indent("\n".join(lines), " " * 8)
            + "\n"
        )


def blackwell_program(below):
    return Products(Dice(below)).program()
