"""A kernel's plan as text, for `tilec show --stage plan`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from tilec.hardware.targets import WARP
from tilec.ir.scheduled import Channel
from tilec.plan import Drain, Loop, Plan, Role, Work
from tilec.plan.order import LongestFirst, Panels

_DEALING = {
    "one each": "a block for each tile",
    "strided": "persistent blocks, each taking every n-th tile",
    "counter": "persistent blocks that draw tiles from a counter",
    "launch control": "persistent blocks that cancel the launch of others, and take their tiles",
}
_QUEUES = {"gemm": "wgmma", "cp_async": "cp.async", "tma_store": "TMA store"}


def format_plan(name: str, plan: Plan) -> str:
    lines = [f"kernel {name}: {plan.threads} threads", f"  work: {_work(plan.work)}"]
    channels = dict.fromkeys(channel for role in plan.roles for channel in role.channels)
    lines += [f"  channel {_channel(channel, plan)}" for channel in channels]
    for role in plan.roles:
        job = ", only for the epilogue" if role.name == "consumer" and plan.has_epilogue_role else ""
        lines.append(f"  role {_role(role)}{job}")
        for loop in role.loops:
            # One line of the program often becomes several operations in a row.
            lines += [f"    {line}" for line, _ in itertools.groupby(_loop(loop))]
            if role is plan.roles[0]:
                lines += [f"      {r.topic} {r.verdict}: {r.message}" for r in plan.pipelining if r.loc == loop.loc]
    return "\n".join(lines) + "\n"


def _work(work: Work) -> str:
    parts = [_DEALING[work.dealing]]
    if isinstance(work.order, Panels):
        parts.append(f"rasterised in panels of {work.order.height}")
    elif isinstance(work.order, LongestFirst):
        parts.append("the longest first")
    if work.team is not None:
        parts.append("with two warpgroups on alternate tiles")
    if math.prod(work.cluster) > 1:
        parts.append(f"in clusters of {' x '.join(map(str, work.cluster))}")
    return ", ".join(parts)


def _channel(channel: Channel, plan: Plan) -> str:
    users = " and ".join(role.name for role in plan.roles if channel in role.channels)
    return f"{channel.name}: a ring of {channel.stages}, used by {users}"


def _role(role: Role) -> str:
    first, last = role.threads.first // WARP, (role.threads.end - 1) // WARP
    text = f"{role.name}: warp {first}" if first == last else f"{role.name}: warps {first} to {last}"
    return f"{text}, {role.registers} registers" if role.registers else text


def _loop(loop: Loop) -> Iterator[str]:
    yield f"loop at {loop.loc}, {loop.stages} stages" if loop.stages > 1 else f"loop at {loop.loc}"
    for step in loop.steps:
        if isinstance(step, Drain):
            yield f"  wait for {_QUEUES[step.queue]}, leaving {step.pending} in flight"
        else:
            yield f"  stage {step.stage}  {step.unit.value:<12}  {step.stmt.loc.line:>4}  {step.stmt.loc.text}"
