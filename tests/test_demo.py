"""The demo keeps its promises."""

import re

import pytest

from examples import digits

pytestmark = pytest.mark.slow


def test_four_bits_match_float_and_ship_what_trained(capsys):
    digits.main()
    printed = capsys.readouterr().out
    (float_accuracy, _, accuracy), (float_bytes, _, size) = zip(*re.findall(r"([\d.]+)% +([\d,]+)", printed))
    assert float(float_accuracy) > 96
    assert float(accuracy) >= float(float_accuracy) - 1
    assert int(size.replace(",", "")) * 6 < int(float_bytes.replace(",", ""))
    assert "5,400 of 5,400 output codes equal" in printed
