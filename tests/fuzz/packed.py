"""Programs as for quantised weights: 4-bit tensors and tiles, and GEMMs whose rows are no multiple of 64."""

import itertools

from tests.fuzz.draft import Dice
from tests.fuzz.programs import Writer


class PackedWriter(Writer):
    def kernel_kind(self, dice):
        narrow, wide = dice.pick(("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"))
        rows, columns = dice.pick(16, 80, 96, 72, 8, 112, 64), dice.pick(64, 128)
        return narrow, wide, dice.pick(128, 128, 256), rows, columns, dice.pick(32, 64)

    def _packed_tensor(self, stem, shape, dtype):
        """Its argument is the bytes that hold it."""
        name, (*outer, last) = self.name(stem), shape
        self.parameters.append(f'{name}: T.Tensor({(*outer, last + last % 2)}, "{dtype}")')
        self.arguments[name] = (*outer, (last + 1) // 2), "uint8", 0, 255
        return name

    def _by_way_of(self, block, shape, dtype):
        scopes = self.dice.pick(("shared",), (), ("fragment",), ("shared", "fragment"), ("fragment", "shared"))
        return [] if shape[1] % 2 else [self.tile(block, "packed", shape, dtype, scope) for scope in scopes]

    def _copy_along(self, block, *places):
        block.add(*(f"T.copy({source}, {target})" for source, target in itertools.pairwise(places)))

    def load(self, block, tile, along):
        dice, (rows, columns) = self.dice, tile.shape
        if not dice.chance(40):
            return super().load(block, tile, along)
        dtype = dice.pick("int4", "uint4", "float4_e2m1fn")
        down, across = (self.index(block, usual) for usual in along)
        shape = self.ragged(down.count * rows, "int8", False), max(2, across.count * columns - dice.pick(0, 0, 32, 6))
        corner = f"[{down.times(rows)}, {across.times(columns, dice.pick(0, 0, 0, 32, 2, 1))}]"
        source = self._packed_tensor("In", shape, dtype) + corner
        self._copy_along(block, source, *self._by_way_of(block, tile.shape, dtype), tile)
        return tile.written()

    def store(self, block, tile):
        dice = self.dice
        if len(tile.shape) != 2 or not dice.chance(40):
            return super().store(block, tile)
        (rows, columns), dtype = tile.shape, dice.pick("int4", "uint4", "float4_e2m1fn")
        shape = self.by.count * rows - (rows > 1), max(2, self.bx.count * columns - dice.pick(0, 0, 32, 6))
        corner = f"[{self.by.times(rows)}, {self.bx.times(columns, dice.pick(0, 0, 2, 1))}]"
        target = self._packed_tensor("Out", shape, dtype) + corner
        return self._copy_along(block, tile.read(), *self._by_way_of(block, tile.shape, dtype), target)


def packed_program(below):
    return PackedWriter(Dice(below)).program()
