"""The card that a notebook shows."""

import re

import jax
import numpy as np
import pytest

import jaxq

RNG = np.random.default_rng(0)


def words(card):
    return " ".join(re.sub(r"<[^>]*>", " ", card).split())


def bars(card):
    return np.array(re.findall(r"height:(\d+)px", card), float)


@pytest.mark.parametrize("hold", [jaxq.unpack, jaxq.pack])
def test_it_shows_the_facts(hold):
    codes = RNG.binomial(15, 0.8, (50, 4)).astype(np.uint8)
    q = hold(jaxq.QTensor(codes, [0.5, 0.25, 1, 2], 3, jaxq.quint4, axis=1))
    card, counts = q._repr_html_(), np.bincount(codes.ravel(), minlength=16)
    for fact in [
        "quint4[50, 4]",
        "per channel on axis 1",
        "scale 0.25 to 2 zero point 3",
        f"{q.nbytes}, {q.nbytes / 800:.1%} of float32",
        f"0.00% lowest, {counts[15] / 200:.2%} highest",
    ]:
        assert fact in words(card)
    assert "sample" not in card
    np.testing.assert_allclose(bars(card), counts / counts.max() * bars(card).max(), atol=1)


@pytest.mark.parametrize("shape", [(200_000, 2), (2, 200_001), (133_333, 3)])
@pytest.mark.parametrize("hold", [jaxq.unpack, jaxq.pack])
def test_a_large_tensor_is_sampled_fairly_and_says_so(shape, hold):
    codes = np.resize(np.int8([-8, 7, 7, 1]), shape)  # a stride would find one of these only
    text = words(hold(jaxq.QTensor(codes, 1.0, dtype=jaxq.qint4))._repr_html_())
    assert "sample of" in text
    np.testing.assert_allclose([float(share) for share in re.findall(r"([\d.]+)% \w+est", text)], [25, 50], atol=0.5)


def test_the_ends_of_int32_are_counted():
    card = jaxq.QTensor(np.int32([-(2**31), 2**31 - 1]), 1.0)._repr_html_()
    assert "50.00% lowest, 50.00% highest" in card
    assert np.flatnonzero(bars(card)).tolist() == [0, len(bars(card)) - 1]


def test_tensors_without_values_have_no_histogram():
    q = jaxq.pack(jaxq.QTensor(np.ones((2, 4), np.int8), 0.5, dtype=jaxq.qint4))
    cards = [jaxq.QTensor(np.ones((0, 4), np.int8), 0.5)._repr_html_(), jax.eval_shape(lambda: q)._repr_html_()]
    closed_over = []
    jax.eval_shape(lambda traced: (cards.append(traced._repr_html_()), closed_over.append(q._repr_html_()))[0], q)
    for card in cards:
        assert "per tensor" in card
        assert not bars(card).size
    assert closed_over == [q._repr_html_()]


@pytest.mark.parametrize("placeholder", [None, 0, "<script>", object(), jax.P()])
def test_placeholders_fall_back_to_text(placeholder):
    q = jax.tree.map(lambda _: placeholder, jaxq.QTensor(np.ones(2, np.int8), 0.5))
    assert q._repr_html_() is None
    assert repr(placeholder) in repr(q)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), jaxq.qint4), ((9, 8), jaxq.quint4), ((9, 11), jaxq.qint2), ((8, 9), jaxq.QType(3))]
)
def test_the_text_beside_it_prints_packed_codes_as_numpy_would(shape, dtype):
    codes = RNG.integers(dtype.qmin, dtype.qmax + 1, shape)
    q = jaxq.pack(jaxq.QTensor(codes, 1.0, dtype=dtype))
    assert repr(q).endswith(f"int_repr=\n{np.array2string(np.asarray(codes), threshold=64)})")
    assert f"{np.mean(codes == dtype.qmax):.2%} highest" in q._repr_html_()
