"""A short and narrow run of `make train`."""

import re

import numpy as np
import pytest

from examples import train


@pytest.mark.slow
def test_int8_learns_as_float_does_and_writes_a_sample(capsys):
    train.main(steps=100, width=64)
    printed = capsys.readouterr().out
    in_float, in_int8 = map(float, re.findall(r"(\d\.\d{3}) +\d+\n", printed))
    shares = np.unique(train.load_text()[1], return_counts=True)[1] / train.load_text()[1].size
    assert in_int8 < -(shares * np.log(shares)).sum()  # That is the best loss for a model that ignores the context.
    assert abs(in_int8 / in_float - 1) < 0.01
    assert re.search(r"writes:\nThe .{200}", printed, re.DOTALL)


def test_a_text_that_is_too_short_is_refused(tmp_path):
    (path := tmp_path / "short.txt").write_text("A few words.")
    with pytest.raises(SystemExit, match="only 12 bytes"):
        train.load_text(path)
