import jax
import pytest

from jaxq.kernels import platform

_forced = jax.make_user_context(None)  # in jit's cache key, so that each spelling is traced anew


@pytest.fixture(params=["cpu", "accelerator"])
def spelling(request, monkeypatch):
    """Run the test with each platform's spelling, on whichever device is here."""
    monkeypatch.setattr(platform, "choose", lambda *args, **spellings: spellings[request.param](*args))
    with _forced(request.param):
        yield request.param
