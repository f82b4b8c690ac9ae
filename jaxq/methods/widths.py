"""Spending a number of bytes on wider weights, where they lower an estimate of the model's error most."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class Width(NamedTuple):
    """One way to store some weights."""

    bytes: int
    harm: float


def spend(room: float, options: Mapping[K, Sequence[Width]]) -> dict[K, int]:
    """Choose an index among each key's options, given `room` more bytes than their first ones take.

    Each step takes the most gain for its bytes that still fits.
    """
    chosen = dict.fromkeys(options, 0)
    while steps := [
        ((now.harm - new.harm) / (new.bytes - now.bytes), key, index)
        for key, widths in options.items()
        for index, new in enumerate(widths)
        if 0 < new.bytes - (now := widths[chosen[key]]).bytes <= room and new.harm < now.harm
    ]:
        _, key, index = max(steps, key=lambda step: step[0])
        room -= options[key][index].bytes - options[key][chosen[key]].bytes
        chosen[key] = index
    return chosen
