"""Pipelined loops of one to seven GEMMs, whose tiles, fragments and scalars feed each other at random."""

from tests.fuzz.draft import Dice, module_text

ROWS = 1024  # of the inputs
SMALL = "T.int32({}) % 3 - 1"  # keeps all sums exact


class Pipeline:
    width = 32  # of every tile
    gemms = (1, 2, 2, 2, 3, 3, 4, 5, 7)

    def __init__(self, dice):
        self.dice = dice
        self.threads, self.m = dice.pick((128, 64), (128, 64), (256, 128), (256, 64))
        self.each = f"for i, j in T.Parallel({self.m}, {self.width}):"
        self.before, self.body, self.outputs = [], [], []
        self.lefts, self.rights, self.results, self.scalars = [], [], [], ["k", "bx"]
        self.inputs = {"In": ((ROWS, self.width), "float16", -1, 1), "Table": ((128,), "int32", 0, 3)}
        self.names = 0

    def new(self, stem, rows, dtype, scope):
        self.names += 1
        self.before.append(f"{stem}{self.names} = T.alloc_{scope}(({rows}, {self.width}), '{dtype}')")
        return f"{stem}{self.names}"

    def scalar(self):
        self.names += 1
        name, old = f"n{self.names}", self.dice.pick(*self.scalars)
        kind = self.dice.pick("formula", "loaded", "running")
        if kind == "running":
            self.before.append(f"{name} = T.alloc_var('int32', init=1)")
            self.body += [f"{name}_before = {name} + 1", f"{name} = ({name} + {old}) % 7"]
            self.scalars += [f"{name}_before"] * 2  # which a later stage cannot compute again
        else:
            self.body.append(f"{name} = " + (f"({old} * 3 + 1) % 5" if kind == "formula" else f"Table[{old} + k]"))
        self.scalars.append(name)

    def load(self, tile, rows):
        top = f"{self.dice.pick(*self.scalars)} * 8 + k * 32"
        kind = self.dice.pick("box", "box", "box", "gather", "pages", "edge")
        if kind == "box":
            self.body.append(f"T.copy(In[{top}, 0], {tile})")
        elif kind == "edge":  # the second block's tile overhangs, and those after it lie outside
            name = f"Edge{len(self.inputs)}"
            self.inputs[name] = ((rows + self.dice.pick(3, 8, 17), 8 * self.width), "float16", -1, 1)
            self.body.append(f"T.copy({name}[bx * {rows}, k * {self.width}], {tile})")
        elif kind == "gather":
            self.body.append(
                f"for i, j in T.Parallel({rows}, {self.width}): {tile}[i, j] = In[Table[i] * 9 + {top}, j]"
            )
        else:
            part = f"{tile}[page * {rows // 2} : (page + 1) * {rows // 2}, :]"
            self.body.append(f"for page in T.serial(2): T.copy(In[Table[page + k] + {top}, 0], {part})")
        return tile

    def left(self):
        dice = self.dice
        if self.lefts and dice.chance(25):
            return dice.pick(*self.lefts)
        if self.results and dice.chance(70):
            source = dice.pick(*self.results[-2:])
        else:
            source = self.load(self.new("a", self.m, "float16", "shared"), self.m)
            self.lefts.append(source)
            if dice.chance(65):
                return source
        tile = self.new("p", self.m, "float16", dice.pick("fragment", "fragment", "shared"))
        self.body.append(f"{self.each} {tile}[i, j] = {self.formula(source)}")
        self.lefts.append(tile)
        return tile

    def right(self):
        if self.rights and self.dice.chance(40):
            tile = self.dice.pick(*self.rights)
            return self.load(tile, self.width) if self.dice.chance(30) else tile
        self.rights.append(self.load(self.new("b", self.width, "float16", "shared"), self.width))
        return self.rights[-1]

    def formula(self, source):
        value = SMALL.format(f"{source}[i, j] + {self.dice.pick(*self.scalars)}")
        for _ in range(self.dice.pick(0, 1, 3)):  # so that there is work to hide
            value = SMALL.format(f"({value}) * 2 + T.int32({source}[i, j])")
        return value

    def gemm(self):
        dice, a, b = self.dice, self.left(), self.right()
        if self.results and dice.chance(20):
            acc, clears = dice.pick(*self.results), False
        else:
            acc, clears = self.new("acc", self.m, "float32", "fragment"), dice.chance(55)
            self.before.append(f"T.fill({acc}, {dice.pick(0, 0, 1)})")
            self.results.append(acc)
        if not clears and dice.chance(35):
            self.body.append(f"{self.each} {acc}[i, j] = {self.formula(dice.pick(*self.results))}")
        self.body.append(f"T.gemm({a}, {b}, {acc}, transpose_B={dice.chance(50)}, clear_accum={clears})")
        if dice.chance(12):
            self.body.append(self.store(acc, "k"))

    def store(self, fragment, step):
        self.outputs.append(f"Out{len(self.outputs)}")
        return f"T.copy({fragment}, {self.outputs[-1]}[bx, {step}, :, :])"

    def program(self):
        dice, count, blocks = self.dice, self.dice.pick(5, 4, 7, 2, 1), self.dice.pick(1, 2, 3, 4)
        for _ in range(dice.pick(*self.gemms)):
            if dice.chance(40):
                self.scalar()
            self.gemm()
        body = self.body
        if dice.chance(25):
            body = ["if Table[k + bx] > 0:", *(f"    {line}" for line in body)]
        extent = dice.pick(count, count, f"T.min(Table[bx] * 2, {count})")
        lines = [
            *self.before,
            f"for k in T.Pipelined({extent}, num_stages={dice.pick(2, 3, 3, 1, 4)}):",
            *(f"    {line}" for line in body),
            *(self.store(acc, 0) for acc in self.results),
        ]
        arguments = self.inputs | dict.fromkeys(self.outputs, ((blocks, count, self.m, self.width), "float32", 0, 3))
        forced = {"rotate": 70, "multicast": 25, "defer_stores": 50, "take_turns": 15, "trim_boxes": 80}
        configs = {f"tilec.{name}": True for name, percent in forced.items() if dice.chance(percent)}
        options = {"pass_configs": configs, "max_sms": dice.pick(None, 2, 1)}
        return module_text(dice, arguments, options, f"with T.Kernel({blocks}, threads={self.threads}) as bx:", lines)


def pipeline_program(below):
    return Pipeline(Dice(below)).program()
