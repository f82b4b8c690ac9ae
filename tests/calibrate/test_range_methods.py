"""A new range method is one new file."""

import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq.calibrate import range_methods
from jaxq.calibrate.range_methods import interface
from tests.helpers import calibrated, normal

NEW_FILE = """
import jax.numpy as jnp
from jaxq.calibrate.range_methods.interface import RangeMethod

class MeanMagnitude(RangeMethod):
    name, reads_values = "mean_magnitude", True

    def range(self, sample):
        extent = 2 * sample.data.mean(jnp.abs(sample.data.values))
        return jnp.maximum(sample.low, -extent), jnp.minimum(sample.high, extent)
"""


def test_a_new_file_serves_arrays_observers_and_recipes(tmp_path, monkeypatch):
    interface.range_method("minmax")  # The built-in methods are registered before the registry is copied.
    monkeypatch.setattr(interface, "_METHODS", dict(interface._METHODS))
    monkeypatch.setattr(range_methods, "__path__", [*range_methods.__path__, str(tmp_path)])
    (tmp_path / "mean_magnitude.py").write_text(NEW_FILE)
    interface._import_methods.cache_clear()

    w, x = normal(0, 64, 3), normal(1, 50, 64)
    with_nan = jnp.concatenate([w, jnp.full((5, 3), np.nan)])
    found = jaxq.choose_qparams(with_nan, axis=1, method="mean_magnitude")
    np.testing.assert_allclose(found.scale.ravel(), 2 * abs(w).mean(0) / 127, rtol=1e-5)

    spec = jaxq.Spec(jaxq.qint8, method="mean_magnitude")
    plan, qstate = calibrated(lambda w, x: x @ w, w, x, recipe=jaxq.Recipe(spec, spec))
    qmodel = plan.convert(w, qstate)
    np.testing.assert_allclose(qmodel["params"]["params"].scale, found.scale, rtol=1e-5)
    # An observer sees the centres of its histogram's bins, which are a 32nd of an octave wide.
    np.testing.assert_allclose(qmodel["activations"]["params"].scale, 2 * abs(x).mean() / 127, rtol=0.01)
