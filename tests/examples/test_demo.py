"""The demo keeps its promises."""

import re

import pytest

from examples import digits

pytestmark = pytest.mark.slow


def test_four_bits_match_float_and_ship_what_trained(capsys, tmp_path):
    digits.main(tmp_path / "digits.onnx")
    printed = capsys.readouterr().out
    in_float, _, trained, shipped = map(float, re.findall(r"([\d.]+)%", printed))
    assert in_float > 96 and trained >= in_float - 1 and abs(shipped - trained) < 0.2
    assert int(re.search(r"([\d,]+) of 5,400 logits equal", printed)[1].replace(",", "")) > 5350
