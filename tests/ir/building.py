"""Small programs written straight in the IR."""

from tilec.dtypes import lookup
from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var, as_expr
from tilec.ir.program import Kernel, Program

HERE = Loc("user.py", 7)
TX = Var("tx", lo=0, hi=63)
BX = Var("bx", lo=0)


def buffer(name, shape, dtype="int32", scope="global"):
    return Buffer.new(name, shape, lookup(dtype), scope)


def program(params, *body, blocks=1, sizes=(), **options):
    """One kernel of 64 threads."""
    grid = tuple(map(as_expr, (blocks, 1, 1)))
    kernel = Kernel("main", grid, (BX, Var("by"), Var("bz")), 64, TX, body, HERE, **options)
    return Program("main", tuple(params), (kernel,), HERE, tuple(sizes))
