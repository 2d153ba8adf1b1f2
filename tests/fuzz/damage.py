"""Valid programs with one random slip each, of the kinds that people make."""

import ast
import copy

from tests.fuzz.draft import Dice
from tests.fuzz.programs import program

CONSTANTS = (0, 1, -1, 2, 3, 7, 100, 1000, 0.5, True, None, "float16", "int8", "bool", "flaot32", (), (4, 4))
FUNCTIONS = (
    "copy", "gemm", "fill", "clear", "reduce_sum", "atomic_add", "transpose", "cumsum", "Parallel", "Pipelined",
    "unroll", "vectorized", "alloc_shared", "alloc_fragment", "alloc_local", "alloc_var", "min", "exp",
    "if_then_else", "int32",
)  # fmt: skip


def _slip(dice, kernel):
    nodes = list(ast.walk(kernel))

    def one(kind, suits=lambda node: True):
        return dice.pick(*(node for node in nodes if isinstance(node, kind) and suits(node)))

    def name():
        return one(ast.Name, lambda node: isinstance(node.ctx, ast.Load) and node.id not in ("T", "layout"))

    def block():
        return one((ast.With, ast.For, ast.If, ast.While)).body

    kind = dice.pick(
        "constant", "constant", "name", "name", "function", "drop", "reverse", "delete", "move", "operator"
    )
    if kind == "constant":
        one(ast.Constant).value = dice.pick(*CONSTANTS)
    elif kind == "name":
        name().id = name().id
    elif kind == "function":
        one(ast.Attribute, lambda node: node.attr in FUNCTIONS).attr = dice.pick(*FUNCTIONS)
    elif kind in ("drop", "reverse"):
        parts = dice.pick(
            *filter(None, (getattr(x, "elts", None) or (isinstance(x, ast.Call) and x.args) for x in nodes))
        )
        parts.pop() if kind == "drop" else parts.reverse()
    elif kind == "operator" and any(isinstance(node, ast.BinOp) for node in nodes):
        one(ast.BinOp).op = dice.pick(ast.Div, ast.FloorDiv, ast.Sub, ast.LShift, ast.Mod, ast.BitAnd, ast.MatMult)()
    else:
        lines = block()
        at = dice.pick(*range(len(lines)))
        taken, lines[at] = copy.deepcopy(lines[at]), ast.Pass()
        if kind == "move":
            lines = block()
            lines.insert(dice.pick(*range(len(lines) + 1)), taken)


def damaged_program(below):
    """It is still valid Python."""
    source = program(below)
    while True:
        module = ast.parse(source)
        _slip(Dice(below), module.body[-1].body[0])
        try:
            compile(text := ast.unparse(module), "<damaged>", "exec")
        except SyntaxError:
            continue
        return text + "\n"
