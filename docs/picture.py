"""Draw the tour's picture: python docs/picture.py"""

from pathlib import Path

import jax
import matplotlib.pyplot as plt

import jaxq

w = jax.random.laplace(jax.random.key(0), (256, 256))
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.3), layout="constrained", gridspec_kw={"wspace": 0.08})
jaxq.plot.staircase(jaxq.QParams(0.5, dtype=jaxq.QType(3)), ax=left)
jaxq.plot.histogram(w, jaxq.choose_qparams(w, jaxq.qint4, method="mse"), ax=right)
left.set_title("A 3-bit grid and its straight-through gradient")
right.set_title("A 4-bit grid that clips to lower its error")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
