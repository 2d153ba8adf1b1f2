"""Pipelined loops whose elementwise work reads tiles and vectors of further tensors, as attention reads its bias."""

from tests.fuzz.draft import Dice
from tests.fuzz.pipelines import Pipeline


class Biased(Pipeline):
    width = 64
    gemms = (1, 2, 2, 2, 3)

    def tensor(self, *shape):
        """A new one, or an earlier one of this rank. The loads overhang its edges."""
        earlier = [name for name, (own, *_) in self.inputs.items() if "Bias" in name and len(own) == len(shape)]
        if earlier and self.dice.chance(25):
            return self.dice.pick(*earlier)
        name = f"Bias{len(self.inputs)}"
        self.inputs[name] = shape, self.dice.pick("float16", "float32", "int32", "int8", "uint8"), 0, 3
        if self.dice.chance(8):
            self.before.append(f"T.annotate_safe_value({{{name}: 2}})")
        return name

    def element(self):
        dice = self.dice
        step, length = dice.pick("k", "k", "Table[k]", "3 - k", *self.scalars), dice.pick(320, 320, 208, 201)
        column = f"({step}) * {dice.pick(64, 64, 16, 3)} + {dice.pick(0, 0, 0, -16, 5)} + j"
        row = dice.pick(f"bx * {self.m} + i", f"bx * {self.m} + i", "i - 24", "bx", "i // 8", f"({step}) * 8 + i")
        kind = dice.pick("tile", "tile", "vector", "slab", "transposed")
        if kind == "vector":
            return f"{self.tensor(length)}[{column}]"
        if kind == "slab":
            return f"{self.tensor(3, 160, length)}[{dice.pick('bx', 'k', 'Table[bx]')}, {row}, {column}]"
        return f"{self.tensor(200, length)}[{f'{row}, {column}' if kind == 'tile' else f'{column}, {row}'}]"

    def gemm(self):
        super().gemm()
        dice = self.dice
        for _ in range(dice.pick(1, 1, 0, 2)):
            result, value = f"{dice.pick(*self.results[-2:])}[i, j]", f"T.float32({self.element()})"
            kind = dice.pick("added", "added", "mask", "copied", "chosen")
            if kind == "copied":
                held = self.new("bias", self.m, "float32", "fragment")
                self.body.append(f"{self.each} {held}[i, j] = {value}")
                value = f"{held}[i, j]"
            if kind == "mask":
                self.body += [self.each, f"    if {value} > 1: {result} = 0"]
            elif kind == "chosen":
                self.body.append(f"{self.each} {result} = T.if_then_else(j < k * 20, {value}, {result})")
            else:
                self.body.append(f"{self.each} {result} += {value}")


def bias_program(below):
    dice = Dice(below)
    forced = {
        f"tilec.{name}": True
        for name, percent in (("stage_inputs", 70), ("alternate_tiles", 10))
        if dice.chance(percent)
    }
    return f"{Biased(dice).program()}\nOPTIONS['pass_configs'] |= {forced}\n"
