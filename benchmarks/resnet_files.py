"""The rows that compare files of ResNet-18, in whichever runtime."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

import jaxq
from benchmarks.timing import print_row
from examples import resnet18


def print_beside_peer(
    peer: str, paths: Mapping[str, Path], times: Mapping[str, float], logits: Mapping[str, np.ndarray]
) -> None:
    sizes, exact = {name: path.stat().st_size for name, path in paths.items()}, logits["float32"]
    for title, found, own in (
        ("Time", times, f"{times[peer] * 1e3:.1f} ms"),
        ("File size", sizes, f"{sizes[peer] / 1e6:.1f} MB"),
    ):
        print_row(f"{title}, over the peer's {own}", *(f"{found[name] / found[peer]:.2f}" for name in paths))
    print_row("SQNR of the logits", *(f"{jaxq.sqnr(exact, x):.2f} dB" for x in logits.values()))
    print_row("Same class as float32", *(f"{resnet18.agreement(exact, x):.1%}" for x in logits.values()))
