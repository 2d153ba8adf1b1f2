"""Stand-ins for the parts of TileLang that tilec does not have."""

from __future__ import annotations

import sys
from typing import NoReturn

from tilec.errors import Loc, ProgramError


class RefusedAttributeError(ProgramError, AttributeError):
    """An AttributeError too, since pickle and others probe every module for names."""


def refusal(name: str, advice: str, kind: type[ProgramError] = ProgramError) -> ProgramError:
    """The error for the line that called the function that calls this."""
    frame = sys._getframe(2)
    return kind(f"{name} is not supported", Loc(frame.f_code.co_filename, frame.f_lineno), advice)


class Refused:
    """It can be imported and named, so that the rest of a file runs. Using it is an error."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __repr__(self) -> str:
        return f"<{self._name}, not supported>"

    def __getattr__(self, name: str) -> Refused:
        if name.startswith("_"):
            raise AttributeError(name)
        return Refused(f"{self._name}.{name}", self._advice)

    def __or__(self, other: object) -> Refused:
        """For annotations, such as `tvm.ir.Range | None`."""
        return self

    __ror__ = __or__

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise refusal(self._name, self._advice)

    __getitem__ = __instancecheck__ = __mro_entries__ = __call__
