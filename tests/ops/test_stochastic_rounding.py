"""`quantize(key=)`: each value goes to one of its two neighbours, and its mean is the value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.float_types.helpers import E2M1, E4M3, E5M2, E8M0, NF4
from tests.helpers import normal

DRAWS = 4000
KEYS = jax.random.split(jax.random.key(0), DRAWS)


def levels_of(dtype):
    if dtype == jaxq.nf4:
        return NF4
    if isinstance(dtype, jaxq.QType):
        return np.arange(dtype.qmin, dtype.qmax + 1, dtype=np.float32)
    values = np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def draws(x, *args, **options):
    return np.float64(jax.jit(jax.vmap(lambda key: jaxq.fake_quantize(x, *args, key=key, **options)))(KEYS))


@pytest.mark.one_quick_case
@pytest.mark.parametrize("dtype", [jaxq.qint4, jaxq.qint16, E4M3, E5M2, E2M1, jaxq.nf4], ids=str)
def test_a_value_goes_up_as_often_as_its_place_between_its_neighbours(dtype):
    levels, rng = levels_of(dtype), np.random.default_rng(0)
    at = rng.integers(0, len(levels) - 1, 64)
    low, high = levels[at], levels[at + 1]
    x = np.float32(low + (high - low) * np.r_[0, 0, 0, 0, rng.uniform(size=60)])
    found, share = draws(x, 1.0, dtype=dtype), (np.float64(x) - low) / (high - low)
    assert ((found == low) | (found == high)).all()
    assert (abs((found == high).mean(0) - share) <= 4.5 * np.sqrt(share * (1 - share) / DRAWS)).all()


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": E2M1, "block_size": {1: 8}, "scale_dtype": E8M0},
        {"dtype": E2M1, "block_size": {1: 8}, "scale_dtype": E4M3},
        {"dtype": E4M3, "block_size": {1: 8}, "scale_dtype": E8M0},
        {"dtype": jaxq.quint2},
        {"dtype": jaxq.quint4, "scale_dtype": jnp.bfloat16},
        {"dtype": jaxq.qint4, "scale_dtype": jnp.float16},
    ],
    ids=["mxfp4", "nvfp4", "mxfp8", "affine", "affine bfloat16", "float16"],
)
def test_its_own_grid_clips_nothing(options):
    x = normal(0, 8, 16)
    x[0], x[0, 0] = abs(x[0]), -0.05  # The nearest zero point would leave this row's lowest value off the grid.
    found = draws(x, axis=0, **options)
    assert (abs(found.mean(0) - x) <= 4.5 * found.std(0) / np.sqrt(DRAWS) + 2e-3 * abs(x).max()).all()


def test_keys_repeat_and_the_ends_saturate():
    x = np.r_[normal(0, 200), np.inf, -np.inf, np.nan].astype(np.float32)
    keys = KEYS[0], jax.random.key_data(KEYS[0]), KEYS[1]
    first, again, other = (np.asarray(jaxq.quantize(x, 0.1, key=key).int_repr) for key in keys)
    assert (first == again).all() and (first != other).mean() > 0.15
    assert first[-3:].tolist() == [127, -128, 0]


def test_the_scale_learns_from_the_codes_that_were_drawn():
    def total(x, scale):
        return (found := jaxq.fake_quantize(x, scale, key=KEYS[0])).sum(), found

    x = normal(0, 32)
    (to_x, to_scale), found = jax.grad(total, (0, 1), has_aux=True)(x, 0.25)
    assert (to_x == 1).all() and (found != np.rint(x * 4) / 4).any()
    np.testing.assert_allclose(to_scale, (found - x).sum() * 4, atol=1e-4)


@pytest.mark.slow
def test_devices_draw_different_noise():
    mesh, x = jax.make_mesh((4,), ("data",)), np.tile(normal(0, 1, 64), (4, 1))

    def rounded(x):
        return jaxq.fake_quantize(x, 0.5, key=jax.random.key(0))

    with jax.set_mesh(mesh):
        for fn in rounded, jax.shard_map(rounded, out_specs=jax.P("data")):
            assert len(np.unique(jax.jit(fn)(jax.device_put(x, jax.P("data"))), axis=0)) == 4


@pytest.mark.parametrize("key", [0, KEYS[:2], np.zeros(2)])
def test_what_is_no_key(key):
    with pytest.raises(TypeError, match=r"key must be one key.*jax.random.key\(0\)"):
        jaxq.quantize(jnp.ones(2), key=key)
