import jax
import pytest

from jaxq.kernels import platform

_forced = jax.make_user_context(None)  # in jit's cache key, so that each implementation is traced anew


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cuda", "tpu"))])
def implementation(request, monkeypatch):
    """Run the test with each platform's implementation, on whichever device is here."""

    def choose(*args, accelerator, **by_platform):
        return by_platform.get(request.param, accelerator)(*args)

    monkeypatch.setattr(platform, "choose", choose)
    with _forced(request.param):
        yield request.param
