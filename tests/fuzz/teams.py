"""The other families' programs, with two warpgroups on alternate tiles and few blocks, so that each has several."""

from tests.fuzz.blackwell import Products
from tests.fuzz.draft import Dice
from tests.fuzz.pipelines import pipeline_program
from tests.fuzz.programs import Writer


class ForTeams(Writer):
    def kernel_kind(self, dice):
        narrow, wide, _, m, n, k = super().kernel_kind(dice)
        return narrow, wide, dice.pick(128, 128, 256) if m % 128 == 0 else 128, min(m, 128), min(n, 96), k

    def begin(self, body):
        self.dice.pick(*[self.pattern] * 8, self.loop, self.branch)(body)


class WithInputs(Products):
    def store(self, fragment, step, where):
        if where is self.after:
            place = self.dice.pick("row * 8 + i, j", "column + j, i", "960 + i, 64 + j", "row * 40 - 50 + i, j")
            where.append(f"{self.each} {fragment}[i, j] += T.float32(In[{place}])")
        super().store(fragment, step, where)

    def program(self):
        return super().program().replace("TARGET = 'sm_100a'\n", "")


def team_program(below):
    dice = Dice(below)
    kind, blocks = dice.pick("plain", "plain", "products", "pipelines"), dice.pick(1, 1, 2)
    if kind == "pipelines":
        source = pipeline_program(below)
    else:
        source = (ForTeams if kind == "plain" else WithInputs)(dice).program()
    forced = {"tilec.alternate_tiles": True, "tilec.stage_inputs": dice.chance(80), "tilec.persistent": True}
    return f"{source}\nOPTIONS['pass_configs'] |= {forced}\nOPTIONS['max_sms'] = {blocks}\n"
