"""Whole-number arithmetic that Python lacks a name for."""

from typing import Any


def ceil_div(size: Any, unit: int) -> Any:
    """How many units it takes to hold `size`, which may be an array."""
    return (size + unit - 1) // unit


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def power_of_two_from(size: int) -> int:
    """The least that is not below `size`."""
    return 2 ** int(max(size, 1) - 1).bit_length()


def bucket(size: int, step: int) -> int:
    """With a step of 16, the next of 16, 32, 48, 64, 96, 128, 192, ...: few shapes to compile."""
    return round_up(max(size, 1), max(power_of_two_from(size) // 4, step))
