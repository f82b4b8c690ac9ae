"""Padding counts in no range, Hessian or error. The oracle is the same model on each sequence alone, unpadded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.collect.batches import call_of
from jaxq.collect.padding import with_padding
from jaxq.graph.evaluate import Tap, evaluate
from tests.helpers import FULL, INT4, decibels, mostly_float, normal

LENGTHS, D = (6, 4), 4
PADDING = np.arange(8) >= np.array(LENGTHS)[:, None]
X = np.where(PADDING[..., None], 50 * normal(1, 2, 8, D), normal(0, 2, 8, D))
PARAMS = {
    "w": normal(2, D, D, scale=0.5),
    "stack": normal(3, 2, D, D, scale=0.5),
    "kernel": normal(4, 3, D, D, scale=0.3),
    "table": normal(5, 16, D),
    "out": normal(6, D, 3),
}
slow = pytest.mark.slow


def attention(w, x, real):
    q = (x @ w).reshape(*x.shape[:2], 2, -1)
    return x + jax.nn.dot_product_attention(q, q, q, mask=real[:, None, None]).reshape(x.shape)


def conv(p, x, real, padding, stride=1, border=0):
    x = x * real[..., None]
    x = jnp.pad(x, ((0, 0), (border, border), (0, 0))) if border else x
    return lax.conv_general_dilated(x, p["kernel"], (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC"))


def recurrent(p, x, real, reverse=False):
    def step(h, given):
        h = jnp.where(given[1][:, None], jnp.tanh(h @ p["w"] + given[0]), h)
        return h, h

    last, states = lax.scan(step, jnp.ones((len(x), D)), (x.swapaxes(0, 1), real.T), reverse=reverse)
    return jnp.concatenate([last[None], states])


def experts(p, x, real):
    rows = x.reshape(-1, D)
    ids = (rows @ p["w"])[:, :2].argmax(-1)
    order = jnp.argsort(ids)
    mixed = lax.ragged_dot(rows[order], p["stack"], jnp.bincount(ids, length=2))
    return rows + jnp.zeros_like(rows).at[order].add(mixed @ p["w"])


def cached(p, x, real):
    def layer(carry, given):
        (h, cache), (i, w) = carry, given
        cache = lax.dynamic_update_slice(cache, (h @ w)[None], (i, 0, 0, 0))
        visible = jnp.pad(real, ((0, 0), (0, 10 - real.shape[1])))[:, None]
        scores = jax.nn.softmax(jnp.einsum("btd,bsd->bts", h, cache[i]), where=visible)
        return (scores @ cache[i], cache), None

    return lax.scan(layer, (x, jnp.zeros((2, len(x), 10, D))), (jnp.arange(2), p["stack"]))[0][0]


MODELS = {
    "lookup": lambda p, x, real: p["table"][abs(3 * x[..., 0]).astype(int) % 16],
    "flattened": lambda p, x, real: jax.nn.relu(x.swapaxes(0, 1).reshape(-1, D) @ p["w"] + 1)[::-1],
    "attention": lambda p, x, real: attention(p["w"], jax.nn.standardize(x), real),
    "layers": lambda p, x, real: lax.scan(lambda h, w: (attention(w, h, real), h), x, p["stack"])[1],
    "cached": cached,
    "pooled": lambda p, x, real: x.mean(1, where=real[..., None]),
    "last": lambda p, x, real: x[jnp.arange(len(x)), real.sum(1) - 1],
    "prefix": lambda p, x, real: jnp.concatenate([jnp.ones((len(x), 1, D)), x], 1)[:, :-1][:, :3],
    "more features": lambda p, x, real: (
        jnp.concatenate([jnp.split(x, 2, -1)[0], jnp.ones((*real.shape, 2))], -1) @ p["w"]
    ),
    "stacked": lambda p, x, real: jnp.stack(jnp.unstack(jnp.tile(x, (1, 1, 2))[..., :D], axis=1)),
    "same": lambda p, x, real: conv(p, x, real, "SAME"),
    "valid": lambda p, x, real: conv(p, x, real, "VALID"),
    "strided": lambda p, x, real: conv(p, x, real, [(1, 1)], 2),
    "padded by hand": lambda p, x, real: conv(p, x, real, "VALID", border=1),
    "max pool": lambda p, x, real: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID"),
    "recurrent": recurrent,
    "backwards": lambda p, x, real: recurrent(p, x, real, reverse=True),
    "map": lambda p, x, real: lax.map(lambda row: row @ p["w"], x),
    "cond": lambda p, x, real: lax.cond(real[0, 0], lambda: x @ p["w"], lambda: jnp.zeros_like(x)),
    "checkpoint": lambda p, x, real: jax.checkpoint(lambda x: jax.nn.gelu(x @ p["w"]))(x),
    "while": lambda p, x, real: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1][:, ::-1] @ p["w"]), (0, x)
    )[1],
    "experts": experts,
}
QUICK = ("lookup", "flattened", "attention", "pooled", "same", "backwards")


def with_head(body):
    return lambda p, x, real: body(p, x, real) @ p["out"]


def seen(plan, batch):
    """For each site, all the values that its observer would count."""
    call, params = call_of(batch, {}), plan._params(PARAMS)
    program, found = with_padding(plan._model.trace(params, call), call), {}

    def tap(site):
        def update(x, state, scope):
            jax.debug.callback(lambda x: found.setdefault(site.name, []).extend(np.asarray(x)[~np.isnan(x)]), x)
            return x, state

        return Tap(site.name, (), update)

    taps = {program.without_padding(site.input): tap(site) for site in program.sites}
    states = {site.name: 0 for site in program.sites}
    jax.jit(lambda: evaluate(program.graph, program.float_inputs(params.arrays, call), taps, states))()
    jax.effects_barrier()
    return found


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in MODELS])
@mostly_float
@pytest.mark.one_quick_case
def test_sites_see_what_they_would_without_the_padding(name):
    plan = jaxq.prepare(with_head(MODELS[name]), PARAMS, X, ~PADDING)
    found = seen(plan, jaxq.Batch(X, real=~PADDING, padding=PADDING))
    alone = [seen(plan, (x[None, :n], np.ones((1, n), bool))) for x, n in zip(X, LENGTHS)]
    assert found.keys() == alone[0].keys()
    for site, values in found.items():
        np.testing.assert_allclose(np.sort(values), np.sort(alone[0][site] + alone[1][site]), atol=1e-4, err_msg=site)


def mlp(p, x, gain=1.0):
    return jax.nn.relu((x * gain) @ p["w"]) @ p["out"]


def test_a_batchs_keywords_override_the_methods():
    plan = jaxq.prepare(mlp, PARAMS, X, gain=np.float32(7))
    batches = [jaxq.Batch(X, gain=np.float32(2), padding=PADDING), (X[:, :1],)]
    scale = plan.convert(PARAMS, plan.calibrate(PARAMS, batches, gain=np.float32(0.1)))["activations"]["w"].scale
    np.testing.assert_allclose(scale, 2 * abs(X[~PADDING]).max() / 127, rtol=1e-5)


@slow
@pytest.mark.parametrize("recipe", [jaxq.Recipe(), FULL], ids=["default", "full-integer"])
def test_ranges_and_the_report_are_those_of_the_real_rows(recipe):
    plan, batch = jaxq.prepare(mlp, PARAMS, X, recipe=recipe), jaxq.Batch(X, padding=PADDING)
    qstate = plan.calibrate(PARAMS, [batch])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), qstate, plan.calibrate(PARAMS, [X[~PADDING]]))
    qstate = plan.calibrate(PARAMS, [X / 100])  # so that some real values are clipped
    found, wanted = plan.report(PARAMS, qstate, batch), plan.report(PARAMS, qstate, X[~PADDING])
    np.testing.assert_allclose([row[3:] for row in found.rows], [row[3:] for row in wanted.rows], 1e-3)
    exact = np.maximum(X @ PARAMS["w"], 0) @ PARAMS["out"]
    assert found.output_sqnr == pytest.approx(decibels(exact[~PADDING], plan.apply(PARAMS, qstate, X)[~PADDING]), 1e-3)


@slow
def test_smoothing_gptq_and_search_ignore_padding():
    params, x = {"w": normal(7, D, 64), "out": normal(8, 64, 3)}, np.where(PADDING[..., None], X, X[..., :1] + X / 4)
    plan, batch = (
        jaxq.prepare(mlp, params, x, recipe=jaxq.Recipe(INT4, None, smooth=True)),
        jaxq.Batch(x, padding=PADDING),
    )

    def rounded(batch):
        return np.hstack(
            [*map(np.ravel, plan.gptq(params, plan.calibrate(params, [batch]), [batch], sequential=True).values())]
        )

    np.testing.assert_allclose(rounded(batch), rounded(x[~PADDING]), atol=1e-4)
    assert not np.allclose(rounded(x), rounded(batch), atol=0.1)
    plan, batch = jaxq.prepare(mlp, PARAMS, X, recipe=jaxq.Recipe(INT4, None)), jaxq.Batch(X, padding=PADDING)
    qstate = plan.calibrate(PARAMS)
    size = plan.report(PARAMS, qstate, batch).bytes + 8
    assert plan.search(PARAMS, [batch], size) == plan.search(PARAMS, [X[~PADDING]], size)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda p, x, real: jnp.sort(x, 1), "followed through sort"),
        (lambda p, x, real: jnp.fft.fft(x, axis=1).real, "followed through fft"),
        (lambda p, x, real: jnp.einsum("bte,btd->bed", jax.nn.one_hot(x.argmax(-1), 8), x), "through dot_general"),
        (lambda p, x, real: real[..., None] * jnp.ones(D), "does not come from the first argument"),
    ],
)
def test_a_site_that_the_padding_cannot_be_followed_to_is_named(body, cause):
    plan = jaxq.prepare(with_head(body), PARAMS, X, ~PADDING)
    with pytest.warns(jaxq.QuantizationWarning, match=f"counts as data at out, because .*{cause}"):
        jax.eval_shape(lambda: plan.calibrate(PARAMS, [jaxq.Batch(X, ~PADDING, padding=PADDING)]))


def test_bad_batches():
    plan = jaxq.prepare(mlp, PARAMS, X)
    with pytest.raises(TypeError, match="mask == 0"):
        jaxq.Batch(X, padding=PADDING.astype(int))
    with pytest.raises(ValueError, match=r"shape \(8, 2\), but .* \(2, 8, 4\)"):
        jaxq.Batch(X, padding=PADDING.T)
    with pytest.raises(TypeError, match="first argument"):
        jaxq.Batch(x=X, padding=PADDING)
    with pytest.raises(TypeError, match="stands for all"):
        plan.calibrate(PARAMS, [(jaxq.Batch(X),)])
    with pytest.raises(TypeError, match="stands for all"):
        jaxq.prepare(mlp, PARAMS, jaxq.Batch(X))
    with pytest.raises(ValueError, match="no finite value"):
        plan.calibrate(PARAMS, [jaxq.Batch(X, padding=np.ones(2, bool))])
