"""Decides in which type an epilogue's input is kept for the gradient.

Sixteen bits do for the usual activations, whose one kink or bend lies at zero, where rounding is finest. In any other
function, rounding could cross a kink, shift a sine, or leave nothing of a difference.
"""

from __future__ import annotations

import enum
import functools

from tilec.ops.kernels.steps import Step, constants_of, steps_of


class _Form(enum.Enum):
    """How a step depends on the value x."""

    FREE = enum.auto()  # not at all
    SCALED = enum.auto()  # c * x
    SIGN = enum.auto()  # c * x > 0
    GATE = enum.auto()  # a + b * sigmoid(c * x), and the like
    BENT = enum.auto()  # b * relu(c * x), or x times a gate
    SUM = enum.auto()  # of any of those
    OTHER = enum.auto()


@functools.lru_cache(maxsize=1024)
def keeps_float32(epilogue: str, dtype: str) -> bool:
    """For a product of this type."""
    if not epilogue:
        return False
    steps = steps_of(epilogue)
    forms = [_Form.SCALED]
    for step in steps[1:]:
        form = _form(step, {forms[n] for n in step.operands}, 0 in constants_of(step, steps))
        if step.name == "div" and forms[step.operands[1]] != _Form.FREE:
            form = _Form.OTHER
        if form == _Form.OTHER or (form == _Form.SCALED and dtype == "float16"):  # c may undo an overflow
            return True
        forms.append(form)
    return False


def _form(step: Step, operands: set[_Form], has_zero: bool) -> _Form:
    bound = operands - {_Form.FREE}
    if not bound:
        return _Form.FREE
    if step.name == "return":
        return _Form.SUM
    if step.name in ("add", "sub"):
        return _Form.GATE if bound == {_Form.GATE} else _Form.SUM
    if step.name == "where":
        return _Form.BENT if bound <= {_Form.SIGN, _Form.SCALED, _Form.BENT} else _Form.SUM
    if step.name in ("mul", "div") and _Form.FREE in operands and _Form.SUM not in bound:
        return bound.pop()
    if step.name == "mul" and bound == {_Form.SCALED, _Form.GATE}:
        return _Form.BENT
    if bound != {_Form.SCALED}:
        return _Form.OTHER
    if step.name in ("lt", "le") and has_zero:
        return _Form.SIGN
    if step.name in ("sigmoid", "tanh", "erf"):
        return _Form.GATE
    return _Form.BENT if step.name in ("relu", "silu", "gelu", "gelu_tanh") else _Form.OTHER
