"""Cluster launch control: a running cluster cancels one that has yet to start, and does its work."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilec.sim.decode import Op, translates
from tilec.sim.faults import ProtocolError
from tilec.sim.instructions.bulk import Issuer, each_lane, own_address, run_of_chunks
from tilec.sim.instructions.moves import halves
from tilec.sim.lanes import ALL_LANES, in_lane, lanes_of
from tilec.sim.machine import Dim3, Step, Strand
from tilec.sim.memory import OFFSET_MASK
from tilec.sim.patterns import CHUNK, LINE
from tilec.sim.report import Form

# An answer is opaque, so its words are the simulator's own: one of these marks, and then x, y and z.
_CANCELLED, _REFUSED = 0x7FF7C1C1, 0x7FF7C1C0
_WORD = 0xFFFFFFFF


@dataclass(slots=True)
class _Requests:
    was_refused: bool = False


def answer_for(first_block: Dim3 | None) -> tuple[int, ...]:
    return (_REFUSED, _WORD, _WORD, _WORD) if first_block is None else (_CANCELLED, *first_block)


@translates("clusterlaunchcontrol.try_cancel")
def _try_cancel(op: Op) -> Step:
    op.ignore("async", "mbarrier::complete_tx::bytes")
    space, to_all = op.space(), bool(op.take("multicast::cluster::all"))
    if space != "shared":
        raise op.unsupported("with generic addresses")
    target, barrier = (own_address(op, operand, space) for operand in op.operands)
    form = Form("launch control", "multicast" if to_all else "one block")

    def issue(strand: Strand, issuer: Issuer) -> None:
        cluster, at = strand.warp.block.cluster, target(strand, issuer.lane)
        requests = cluster.blocks[0].unit(_Requests)
        if requests.was_refused:
            raise ProtocolError("a cluster tries to cancel a launch after a try has failed")
        first_block = cluster.cancel_next()
        requests.was_refused = first_block is None
        cluster.launch.forms.add(form)
        pieces = np.array(answer_for(first_block), np.uint32).view(np.complex128)
        ranks = (1 << len(cluster.blocks)) - 1 if to_all else None
        for address, signalled in issuer.receivers(at, barrier(strand, issuer.lane), ranks):
            place = issuer.shared(
                address, CHUNK, run_of_chunks(at % LINE, CHUNK), at & OFFSET_MASK & -LINE, "shared::cluster"
            )
            issuer.load(None, pieces, place, signalled)

    return each_lane(op, issue)


@translates("clusterlaunchcontrol.query_cancel")
def _query(op: Op) -> Step:
    axis = op.take_matching(r"get_first_ctaid::([xyz])")
    if not (axis or op.take("is_canceled")):
        raise op.unsupported("for all three axes at once")
    d, slots = op.target(op.operands[0]), halves(op, op.operands[1])

    def step(strand: Strand) -> None:
        answers = {tuple(in_lane(strand.registers[slot], lane) for slot in slots) for lane in lanes_of(strand.mask)}
        mark, *first_block = (half >> shift & _WORD for half in answers.pop() for shift in (0, 32))
        if answers or mark not in (_CANCELLED, _REFUSED):
            raise ProtocolError("the lanes do not all hold one answer of clusterlaunchcontrol.try_cancel")
        strand.registers[d] = first_block["xyz".index(axis[1])] if axis else ALL_LANES * (mark == _CANCELLED)

    return step
