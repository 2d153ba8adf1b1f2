"""Statements that few programs have: views, reducers, single threads' work and ranges of threads."""

from tests.fuzz.draft import Block
from tests.fuzz.tiles import Tiles

TX = "T.get_thread_binding()"


class Oddities(Tiles):
    def oddity(self, block, tile):
        kinds = [
            self.view,
            self.grouped,
            self.reducer,
            self.histogram,
            self.row_by_row,
            self.barrier,
            self.poke,
            self.vectors,
        ]
        kinds += [self.per_thread, self.divergent, self.uneven, self.across_lanes] * (
            tile.scope == "shared" and not block.is_partial
        )
        self.dice.pick(*kinds)(block, tile)

    def view(self, block, tile):
        """Reads or changes the tile under another shape."""
        rows, columns = tile.shape
        shape = self.dice.pick(
            (columns, rows), (1, rows * columns), (rows * 2, columns // 2) if columns % 2 == 0 else tile.shape
        )
        block.add(f"{(name := self.name('view'))} = T.reshape({tile.read()}, {shape})")
        if self.dice.chance(50):
            copy = self.new(block, "tile", shape, tile.dtype, self.dice.pick("fragment", "shared"), False)
            self.each(block, shape, f"{copy.written()}[i, j] = {self.small(f'{name}[i, j]')}")
        else:
            self.each(block, shape, f"{name}[i, j] = {self.small(f'T.int32({name}[i, j]) + i')}")
            tile.written()

    def grouped(self, block, tile):
        """Reduces each group of columns."""
        rows, columns = tile.shape
        groups = self.dice.pick(*(n for n in (1, 2, 3, 4) if columns % n == 0))
        dim, shape = self.dice.pick(2, 1, 0), (rows, groups, columns // groups)
        out = self.new(block, "peaks", shape[:dim] + shape[dim + 1 :], "int32", "fragment", False)
        block.add(f"T.reduce_max(T.reshape({tile.read()}, {shape}), {out.written()}, dim={dim})")

    def reducer(self, block, tile):
        at, extent = self.dice.pick(("i", tile.shape[0]), ("j", tile.shape[1]), ("(i + j) % 5", 5), ("0", 1))
        name, kind = self.name("reducer"), self.dice.pick("sum", "max", "bitxor")
        block.add(f'{name} = T.alloc_reducer({extent}, "int32", op="{kind}")', f"T.reducer_init({name})")
        self.each(block, tile.shape, f"T.reducer_update({name}[{at}], T.int32({tile.read()}[i, j]) % 5)")
        out = self.new(block, "row", (extent,), "int32", self.dice.pick("fragment", "shared"), False)
        block.add(f"T.finalize_reducer({name})")
        self.each(block, (extent,), f"{out.written()}[i] = {name}[i] % 100")

    def histogram(self, block, tile):
        counts = self.new(block, "counts", (7,), "int32", "shared", False)
        block.add(f"T.clear({counts.written()})")
        self.each(block, tile.shape, f"T.atomic_add({counts}[T.int32({tile.read()}[i, j]) % 7], 1)")

    def row_by_row(self, block, tile):
        rows, columns = tile.shape
        out = self.new(block, "row", (rows,), "int32", self.dice.pick("fragment", "shared"), False)
        steps = f"for j in T.serial({self.dice.pick(min(columns, 3), columns, f'i % {columns}')}):"
        self.each(block, (rows,), f"{out.written()}[i] = 0", steps, f"    {out}[i] += T.int32({tile.read()}[i, j]) % 5")

    def barrier(self, block, _):
        block.add("T.sync_threads()")

    def poke(self, block, tile):
        """Sets an element or a row."""
        if tile.scope == "shared" and not block.is_partial:
            block.add(f"if {TX} == {self.threads - 1}:", f"    {tile.written()}[0, {tile.shape[1] - 1}] = 1")
        elif tile.scope == "fragment":
            self.each(block, tile.shape, f"if i == {self.looked_up(block).text}:", f"    {tile.written()}[i, j] = 1")

    def vectors(self, block, tile):
        """Each iteration takes a few columns, in a loop of its own that may end early."""
        rows, columns = tile.shape
        width = self.dice.pick(*(n for n in (4, 8, 2, 1) if columns % n == 0))
        out = self.new(block, "tile", tile.shape, self.dice.pick(*self.types), self.dice.pick("shared", "fragment"))
        kind, at = self.dice.pick("vectorized", "serial", "unroll"), f"[i, j * {width} + v]"
        ending = self.early_end(kind)
        block.add(f"T.clear({out.written()})")
        steps = f"for v in T.{kind}({width}):", *ending, f"    {out}{at} = {self.small(f'{tile.read()}{at}')}"
        self.each(block, (rows, columns // width), *steps)

    def early_end(self, kind):
        return ["    if v > i % 5:", "        break"] if kind == "serial" else []

    def uneven(self, block, tile):
        """A loop whose iterations differ from thread to thread, each over a row of its own."""
        (rows, columns), step = tile.shape, self.name("step")
        own = f"{tile.written()}[{TX}, {step}]"
        block.add(f"if {TX} < {rows}:", f"    for {step} in T.serial({TX} % {min(columns, 5) + 1}):")
        block.add(f"        {own} = {self.small(f'T.int32({own}) + 1')}")

    def across_lanes(self, block, tile):
        if self.threads % 32 == 0:
            value = f"T.int32({tile.read()}[{TX} % {tile.shape[0]}, {TX} % {tile.shape[1]}]) % 7"
            call = self.dice.pick("warp_reduce_sum({})", "shfl_xor({}, 5)", "syncthreads_count({} > 1)")
            out = self.tensor("Out", (self.bx.count, self.by.count, self.threads), "int32", 2, 2)
            block.add(f"{out}[bx, by, {TX}] = T.{call.format(value)}")

    def per_thread(self, block, tile):
        (rows, columns), name = tile.shape, self.name("mine")
        count = min(columns, self.dice.pick(4, 8, 3))
        out = self.tensor("Out", (self.bx.count, self.by.count, self.threads, count), tile.dtype, 2, 2)
        block.add(f'{name} = T.alloc_local(({count},), "{tile.dtype}")')
        block.add(
            f"T.copy({tile.read()}[{TX} % {rows}, :{count}], {name})", f"T.copy({name}, {out}[bx, by, {TX}, :{count}])"
        )

    def divergent(self, block, tile):
        """Some threads write, and then read what their neighbours wrote."""
        rows, columns = tile.shape
        count, value = min(rows * columns, self.threads), self.name("value")
        own, other = (f"{tile}[{at} // {columns}, {at} % {columns}]" for at in (TX, f"(({TX} + 34) % {count})"))
        block.add(f"if {TX} % 2 == 0 and {TX} < {count}:", f"    {own} = {self.small(TX)}")
        block.add(f"    {value} = T.int32({other})", f"    {own} = {self.small(f'{value} + 1')}")
        tile.written()

    def some_threads(self, block, write):
        """A range of warps has fragments of its own, and shares only the shared tiles."""
        size = 128 if self.threads > 128 and self.dice.chance(70) else 32 * self.dice.pick(1, 2)
        if self.threads <= size or self.threads % 32 or block.is_partial:
            return
        inner = Block(block, hides_fragments=True)
        write(inner, size)
        block.nest(f"if {self.dice.pick(f'{TX} < {size}', f'{TX} >= {self.threads - size}')}:", inner)
