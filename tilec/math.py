"""Integer helpers, for tilec itself and for the code around a kernel."""

__all__ = ["cdiv", "next_power_of_2", "round_up"]


def cdiv(a: int, b: int) -> int:
    """a / b, rounded up.

    >>> cdiv(7, 2), cdiv(8, 2)
    (4, 4)
    """
    return (a + b - 1) // b


def round_up(number: int, step: int) -> int:
    """The least multiple of `step` that is at least `number`.

    >>> round_up(7, 4), round_up(8, 4)
    (8, 8)
    """
    return cdiv(number, step) * step


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least x.

    >>> [next_power_of_2(x) for x in (0, 1, 5, 8)]
    [1, 1, 8, 8]
    """
    return 1 << max(x - 1, 0).bit_length()
