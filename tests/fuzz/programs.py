"""A random program is a value that can be printed, pasted into a test, and shrunk."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from tests.fuzz.layers import OTHERS, PRODUCTS, TOKENS, VOCABULARY, WIDTH, WRAPPERS

LAYERS = PRODUCTS | OTHERS | WRAPPERS
STYLES = ("full_integer", "static", "dynamic", "weight_only", "smoothed")


class Step(NamedTuple):
    layer: str
    seed: int
    inner: tuple = ()


class Program(NamedTuple):
    steps: tuple
    dtype: str = "float32"
    style: str = "full_integer"
    recipe_seed: int | None = None  # None stands for the plainest recipe of the style

    def fn(self, params, x, ids, padding):
        return Context(params, ids, padding).run(self.steps, x)

    def params(self):
        created = {}
        jax.eval_shape(lambda x, *more: Context(created, *more).run(self.steps, x), *self.arguments(1))
        return {name: x.astype(self.dtype) for name, x in created.items()}

    def arguments(self, batch):
        rng = np.random.default_rng(batch)
        padding = np.arange(TOKENS) > rng.integers(1, TOKENS, (batch, 1))
        x = rng.normal(size=(batch, TOKENS, WIDTH)).astype(self.dtype)
        return x, rng.integers(0, VOCABULARY, (batch, TOKENS), np.int32), padding

    def recipe(self, wide):
        """With 16 bits throughout if `wide`, and otherwise with the types that people ship."""
        rng = np.random.default_rng(self.recipe_seed or 0)

        def choice(*options):
            return options[0 if self.recipe_seed is None else rng.integers(len(options))]

        def specs(style):
            layout = choice({}, {}, {"granularity": "tensor"}, {"block_size": 4}, {"symmetric": False})
            weights = jaxq.Spec(choice(jaxq.qint8, jaxq.qint8, jaxq.qint4) if not wide else jaxq.qint16, **layout)
            dtype = choice(jaxq.qint8, jaxq.quint8, jaxq.qint16) if not wide else choice(jaxq.qint16, jaxq.quint16)
            return weights, None if style == "weight_only" else jaxq.Spec(dtype, dynamic=style == "dynamic")

        weights = [name for name in self.params() if name.endswith("weight")]
        if self.style == "full_integer":  # Experts stay in float there, so a rule for them is an error.
            weights = [name for name in weights if not name.startswith("experts")]
        ruled = choice(None, jaxq.Recipe(*specs(choice("static", "dynamic", "weight_only"))))
        rules = choice([], [(choice(*weights), ruled)])
        options = {"full_integer": self.style == "full_integer", "smooth": self.style == "smoothed"}
        forward, gradients = specs(self.style), choice(None, jaxq.Spec(jaxq.qint16 if wide else jaxq.qint8))
        return jaxq.Recipe(*forward, rules, gradients=gradients, **options)

    def simpler(self):
        """Each program that has one thing less."""
        for steps in _without_one(self.steps):
            if _has_a_site(steps):
                yield self._replace(steps=steps)
        for field, plain in ("dtype", "float32"), ("recipe_seed", None):
            if getattr(self, field) != plain:
                yield self._replace(**{field: plain})


def generate(seed):
    rng = np.random.default_rng(seed)

    def step(*tables):
        table = tables[rng.integers(len(tables))]
        inner = [step(PRODUCTS, OTHERS) for _ in range(rng.integers(1, 3))] if table is WRAPPERS else []
        return Step(str(rng.choice(list(table))), int(rng.integers(10**6)), tuple(inner))

    steps = step(PRODUCTS), *(step(PRODUCTS, OTHERS, OTHERS, WRAPPERS) for _ in range(rng.integers(1, 4)))
    if not _has_a_site(steps):
        steps += (Step("dense", 0),)
    dtype = rng.choice(["float32", "bfloat16", "float16"], p=[0.7, 0.15, 0.15])
    style = rng.choice(STYLES, p=[0.6, 0.1, 0.1, 0.1, 0.1])
    return Program(steps, str(dtype), str(style), int(rng.integers(10**6)))


def walk(steps):
    for step in steps:
        yield step
        yield from walk(step.inner)


def _has_a_site(steps):
    """Experts do not count, since a full-integer plan leaves them in float."""
    return any(step.layer in (*PRODUCTS, "scanned") and step.layer != "experts" for step in walk(steps))


def _without_one(steps):
    for i, step in enumerate(steps):
        thinner = [(step._replace(inner=inner),) for inner in _without_one(step.inner)]
        for replacement in dict.fromkeys([(), step.inner, *thinner]):
            yield steps[:i] + replacement + steps[i + 1 :]


@dataclasses.dataclass
class Context:
    """What a layer is given. Its parameters are created when they are first asked for."""

    params: dict
    ids: jax.Array
    padding: jax.Array

    def run(self, steps, h):
        for step in steps:
            own = dataclasses.replace(self)
            own.step, own.dtype, own.numbers = step, h.dtype, itertools.count()
            own.rng = np.random.default_rng(step.seed)
            inner = [lambda c, h: c.run(c.step.inner, h)] if step.layer in WRAPPERS else []
            h = LAYERS[step.layer](own, h, *inner)
        return h

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def low(self):
        """A number that models use to mask a score."""
        lowest = float(jnp.finfo(self.dtype).min)
        return self.choice(-30.0, -1000.0, -1e4, max(-1e9, lowest / 2), lowest / 2, -math.inf)

    def parameter(self, values, kind="constant"):
        name = f"{self.step.layer}{self.step.seed}_{next(self.numbers)}_{kind}"
        return jnp.asarray(self.params.setdefault(name, values), self.dtype)

    def weight(self, *shape):
        return self.parameter(self.rng.normal(size=shape) / math.sqrt(WIDTH), "weight")

    def vector(self, *shape):
        return self.parameter(self.rng.normal(size=shape) / 2, "vector")

    def gain(self, *shape):
        return self.parameter(self.rng.uniform(0.5, 1.5, shape) * self.rng.choice([-1, 1], shape), "gain")
