"""Small programs as the passes see them, for the examples that open the passes and for the tests of the plan."""

import difflib
import itertools
import textwrap
import warnings
from unittest import mock

from tests.fuzz.trial import load
from tilec.backends import lowering
from tilec.explain.replay import Replay
from tilec.hardware.targets import TARGETS
from tilec.ir import scheduled
from tilec.ir import stmt as ir
from tilec.ir.explicit import DependentLaunch, Semaphore
from tilec.ir.printer import format_block, format_expr
from tilec.options import Options

HEAD = """\
import tilec.language as T
Big, Wide = T.Tensor((4096, 256), "float16"), T.Tensor((4096, 256), "float32")
@T.prim_func
def main(A: Big, B: Big, C: Wide, I: T.Tensor((4096,), "int32"), n: T.int32, D: Wide):
    with T.Kernel({grid}, threads={threads}) as bx:
        tx = T.get_thread_binding()
        a, b = T.alloc_shared(({rows}, 64), "float16"), T.alloc_shared((64, 64), "float16")
        s, acc = T.alloc_fragment(({rows}, 64), "float32"), T.alloc_fragment(({rows}, 64), "float32")
        p, row = T.alloc_fragment(({rows}, 64), "float16"), T.alloc_fragment(({rows},), "float32")
"""
FIRST_LINE = HEAD.count("\n") + 1


def program_of(body, grid=1, threads=128, rows=64):
    """A kernel's body may use the names of HEAD."""
    lines = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    return load(HEAD.format(grid=grid, threads=threads, rows=rows) + lines + "\n").main


def replay(body, target="sm_90a", grid=1, threads=128, rows=64, **options):
    """Compiles a kernel's body as far as its CUDA source."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Replay(program_of(body, grid, threads, rows).program, TARGETS[target], Options(**options))


def plan_of(body, **settings):
    return replay(body, **settings).kernels[0].plan


def why_declined(body, topic, **settings):
    (remark,) = (x for x in replay(body, **settings).compiled.remarks if x.topic == topic)
    assert remark.verdict == "declined"
    return remark.message


def before(name, body, **settings):
    """The statements that a pass is given, and the kernel's context."""
    watched = replay(body, **settings).kernels[0]
    (block,) = _around(name, watched)[0].values()
    return block, watched.context


def show(name, body, **settings):
    """Prints an outline of the program, in which `-` marks what the pass removes and `+` what it adds."""
    old, new = (_outline_of(roles) for roles in _around(name, replay(body, **settings).kernels[0]))
    assert old != new, f"{name} leaves this program alone"
    print(*_differences(old, new), sep="\n")


def outline(body, **settings):
    """Prints the program as the first pass gets it."""
    print(*_outline(replay(body, **settings).kernels[0].context.kernel.body), sep="\n")


def _differences(old, new):
    matcher = difflib.SequenceMatcher(None, *([line.strip() for line in side] for side in (old, new)), autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            yield from (f"- {line}" for line in old[old_start:old_end])
        yield from (f"{' ' if kind == 'equal' else '+'} {line}" for line in new[new_start:new_end])


def kernel_lines(source):
    """The lines of a file's kernels, without their comments and directives."""
    lines = (line.split("//")[0].rstrip() for line in source[source.index('extern "C"') :].splitlines())
    return [line for line in lines if line and not line.lstrip().startswith("#")]


def show_cuda(name, body, **settings):
    """Prints how a step of the lowering, or an option, changes the CUDA of a kernel, from its first change on."""

    def lines(**options):
        return [line[2:] for line in kernel_lines(replay(body, **settings, **options).compiled.source)[:-1]]

    if hasattr(Options(), name):
        old = lines(**{name: False})
    else:
        with mock.patch.object(lowering, name, lambda block, _: block):
            old = lines()
    print(*itertools.dropwhile(lambda line: line[0] == " ", _differences(old, lines())), sep="\n")


def _around(name, watched):
    roles = [{"": watched.context.kernel.body}, *(snapshot.roles for snapshot in watched.journal.snapshots)]
    position = [snapshot.name for snapshot in watched.journal.snapshots].index(name)
    return roles[position], roles[position + 1]


def _outline_of(roles):
    roles = {name: block for name, block in roles.items() if block}
    if len(roles) == 1:
        return list(_outline(*roles.values()))
    return [line for name, block in roles.items() for line in (f"{name}:", *_indented(block))]


def _indented(block):
    return (f"  {line}" for line in _outline(block))


def _outline(block):
    for stmt in block:
        if isinstance(stmt, ir.Parallel):
            kind, body = "async" if stmt.asynchronous else "parallel", _one_line(stmt.body)
            yield f"{kind} {body}" if len(body) < 100 else f"{kind} loop that sets {', '.join(_set_by(stmt))}"
        elif isinstance(stmt, scheduled.WarpStore):
            yield "warp store"
        elif stmt.blocks:
            yield f"{_head(stmt)}:"
            yield from _indented(stmt.blocks[0])
            if isinstance(stmt, ir.If) and stmt.otherwise:
                yield "else:"
                yield from _indented(stmt.otherwise)
        else:
            yield _simple(stmt)


def _set_by(stmt):
    return sorted(buffer.name for buffer in ir.written([stmt]))


def _one_line(block):
    return " ".join(line.strip() + ("" if line.endswith(":") else ";") for line in _outline(block)).rstrip(";")


def _head(stmt):
    match stmt:
        case ir.For():
            return f"for {stmt.var.name} in range({format_expr(stmt.extent)})"
        case ir.If():
            return f"if {format_expr(stmt.condition)}"
        case ir.Forever():
            return "while True"
        case ir.OnThreads():
            return f"on threads {stmt.first} to {stmt.first + stmt.count - 1}"
    return type(stmt).__name__


def _simple(stmt):
    match stmt:
        case ir.Gemm():
            text = f"{stmt.c.buffer} += {stmt.a.buffer} @ {stmt.b.buffer}"
            if stmt.clear != ir.FALSE:
                text = (
                    text.replace("+=", "=") if stmt.clear == ir.TRUE else f"{text}, from 0 if {format_expr(stmt.clear)}"
                )
            pair = ", on a pair" if stmt.plan and stmt.plan.blocks > 1 else ""
            return f"{stmt.plan.emitter if stmt.plan else 'gemm'} {text}{pair}"
        case ir.Reduce():
            lanes = "" if stmt.across_lanes else " within each lane"
            return f"{stmt.dst.buffer} = {stmt.kind} of {stmt.src.buffer}{lanes}"
        case ir.Let():
            return f"{stmt.var.name} = {format_expr(stmt.value)}"
        case scheduled.ChannelOp():
            return f"{stmt.kind} {stmt.channel.name}"
        case scheduled.TensorCopy():
            sides = (stmt.tensor, stmt.tile) if stmt.channel else (stmt.tile, stmt.tensor)
            multicast = f", a part for {stmt.receivers} blocks" if stmt.multicast is not None else ""
            eviction = "" if stmt.eviction == "evict_normal" else f", {stmt.eviction}"
            text = f"tma {sides[0].buffer} to {sides[1].buffer}{multicast}{eviction}"
            if stmt.trimmed_if is None:
                return text
            return f"{text}, or {' x '.join(map(str, stmt.trimmed_extents))} if {format_expr(stmt.trimmed_if)}"
        case Semaphore():
            return f"{'signal' if stmt.signals is None else 'wait for'} {format_expr(stmt.counter)}"
        case scheduled.PrefetchBox():
            return f"prefetch {stmt.tensor.buffer}"
        case DependentLaunch():
            return "let the next kernel start" if stmt.kind == "trigger" else "wait for the previous kernel"
        case scheduled.Wait():
            return f"wait for {stmt.on}, leaving {stmt.pending}"
    text = format_block([stmt])
    return text
