"""Programs whose GEMMs have block scales, in every format and layout, among plain fp8 ones."""

from tests.fuzz.draft import ZERO, Dice
from tests.fuzz.packed import PackedWriter
from tests.fuzz.programs import Writer
from tilec.math import cdiv

E2M1, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"


class ScaledWriter(PackedWriter):
    load, store = Writer.load, Writer.store

    def kernel_kind(self, dice):
        self.suits_pairs = dice.chance(35)  # they need tiled scales that come by TMA in each iteration
        if self.suits_pairs:
            return E4M3, "float32", dice.pick(128, 256), 128, dice.pick(64, 128, 32), 128
        threads, rows = dice.pick((128, 128), (128, 128), (256, 128), (256, 256), (128, 64), (64, 24))
        columns, depth = dice.pick(32, 64, 128, 16, 40), dice.pick(128, 64, 128, 32)
        return dice.pick(E4M3, "float8_e5m2"), "float32", threads, rows, columns, depth

    def options(self):
        options = super().options()
        options["pass_configs"].setdefault("tilec.block_pairs", self.suits_pairs or self.dice.chance(40))
        return options

    def gemm(self, block, acc=None, a=None, clear="False", outside=10):
        dice, step = self.dice, self.step(block)
        k = self.k if a is None else a.shape[1]
        if k % 32 or dice.chance(10):
            return super().gemm(block, acc, a, clear, outside)
        if acc is None:
            acc, clear = self.accumulator(block, (self.m, self.n), False), "True"
        formats = [(self.narrow, E8M0, 32), (E2M1, E8M0, 32), (E2M1, E4M3, 16)]
        usual = formats[0] if a else dice.pick(*formats)
        operands, keywords = [], []
        for side, rows, tile in zip("AB", acc.shape, (self.by, self.bx), strict=True):
            dtype, scale, length = dice.usually(usual, *formats, (self.narrow, E8M0, k), theme="elements")
            is_turned = dtype != E2M1 and not (a and side == "A") and dice.wild()
            order = slice(None, None, -1 if is_turned else 1)
            if a and side == "A":
                operands.append(a.read())
            elif dtype == E2M1:
                operands.append(self._codes(block, (rows, k), (tile, step)))
            else:
                operands.append(self.operand(block, side.lower(), (rows, k)[order], (tile, step)[order], outside))
            keywords.append(f"transpose_{side}={is_turned == (side == 'A')}")
            if not dice.wild(0.5):
                keywords.append(f"scale_{side}={self._scales(block, scale, rows, k // length, (tile, step))}")
        self.some(block)
        block.add(f"T.gemm({operands[0]}, {operands[1]}, {acc.written()}, {', '.join(keywords)}, clear_accum={clear})")
        return acc

    def _codes(self, block, shape, along):
        (rows, k), (down, across) = shape, along
        tensor = self._packed_tensor("In", (self.ragged(down.count * rows, "int8", False), across.count * k), E2M1)
        tile = self.tile(block, "codes", shape, E2M1, self.dice.usually("shared", "fragment", theme="operands"))
        block.add(f"T.copy({tensor}[{down.times(rows)}, {across.times(k)}], {tile})")
        return tile

    def _scales(self, block, dtype, rows, count, along):
        """They are 2 or more, so that 4-bit floats times them are integers. Some are loaded ahead of the loop."""
        dice = self.dice
        while block.parent and not block.hides_fragments and dice.chance(8 if self.suits_pairs else 20):
            block = block.parent
            along = [at if at in (self.bx, self.by, *block.counters) else ZERO for at in along]
        is_tiled = count % 4 == 0 and (self.suits_pairs or dice.chance(60))
        shape = (cdiv(rows, 128), count // 4, *dice.pick((2, 256), (512,), (32, 16))) if is_tiled else (rows, count)
        extents = along[0].count * shape[0], along[1].count * shape[1], *shape[2:]
        self.parameters.append(f'{(name := self.name("Scales"))}: T.Tensor({extents}, "{dtype}")')
        self.arguments[name] = (extents, "uint8", 128, 129) if dtype == E8M0 else (extents, dtype, 2, 3)
        tile = self.tile(block, "scales", shape, dtype, dice.usually("shared", "fragment", theme="operands"))
        corner = along[0].times(shape[0]), along[1].times(shape[1]), *["0"] * len(shape[2:])
        block.add(f"T.copy({name}[{', '.join(corner)}], {tile}{', disable_tma=True' * dice.wild(1, 'loads')})")
        return f"T.tiled_scales({tile})" if is_tiled else tile


def scaled_program(below):
    return ScaledWriter(Dice(below)).program()
