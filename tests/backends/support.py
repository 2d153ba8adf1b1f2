"""Reads the CUDA of a program."""

from tests.passes import kernel_lines
from tests.schedule.decisions import planned


def cuda(program, **options):
    """The kernel for Hopper, without comments."""
    return "\n".join(kernel_lines(planned(program, **options).source))


def split_at(text, marker):
    """What stands before the first line that has `marker`, and the rest."""
    start = text.rindex("\n", 0, text.index(marker))
    return text[:start], text[start:]
