"""Programs in which jumps are common, and single threads jump out of their vectorised loops too."""

from tests.fuzz.draft import Dice
from tests.fuzz.oddities import TX
from tests.fuzz.programs import Writer


class JumpWriter(Writer):
    def begin(self, body):
        self.dice.theme = "control"
        super().begin(body)
        if tiles := [tile for tile in body.visible() if len(tile.shape) == 2]:
            self.vectors(body, self.dice.pick(*tiles))

    def early_end(self, kind):
        test = self.dice.pick("v > i % 5", "(v + i + j) % 3 == 0", "v == bx")
        return [f"    if {test}:", f"        {self.dice.pick('break', 'continue')}"]

    def end(self, body):
        width, jump = self.dice.pick(8, 4, 3, 32), self.dice.pick("T.thread_return()", "break", "continue")
        out = self.tensor("Out", (self.bx.count, self.by.count, self.threads, width), "int32", 2, 2)
        body.add(f"for v in T.vectorized({width}):", f"    if v == {TX} % 7:", f"        {jump}")
        body.add(f"    {out}[bx, by, {TX}, v] = v")


def jump_program(below):
    return JumpWriter(Dice(below)).program()
