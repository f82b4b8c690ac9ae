"""The examples' own code, on made-up data."""

import gzip

import jax
import numpy as np
import pytest

import jaxq
from examples import fashion_mnist
from tests.helpers import FULL


def test_fashion_mnist_reads_its_files_and_is_all_integer(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 28, 28, 1), np.uint8)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes([3, 7])))
    images, labels = fashion_mnist.load(tmp_path, "t10k")
    np.testing.assert_allclose(images, pixels / 255, 1e-6)
    assert labels.tolist() == [3, 7]
    plan = jaxq.prepare(fashion_mnist.classify, jax.eval_shape(fashion_mnist.init, 0), images, recipe=FULL)
    assert len(plan.sites) == 7 + 2 and "In float" not in repr(plan)
    with pytest.raises(SystemExit, match=r"train-images.*--data"):
        fashion_mnist.load(tmp_path, "train")
