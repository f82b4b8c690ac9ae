"""Set-up shared by the tests and the docstring examples."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import jaxq

os.environ["MPLBACKEND"] = "agg"  # no windows
jax.config.update("jax_num_cpu_devices", 4)
# Most of the tests' time is spent compiling. The workers, and later runs, share what has been compiled once.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.register_profile("thorough", deadline=None, max_examples=200, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxq=jaxq)
