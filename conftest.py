"""Set-up shared by the tests and the docstring examples."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import jaxq

os.environ["MPLBACKEND"] = "agg"  # Plots must open no window.
jax.config.update("jax_num_cpu_devices", 4)
# Most of the tests' time is spent compiling. The workers, and later runs, share what has been compiled once.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# These three save about a quarter of the time, and change no compiled code. Tracing makes many short-lived objects,
# lowering records a traceback for each op, and splitting a program among threads gains nothing beside a second worker.
gc.set_threshold(50_000)
jax.config.update("jax_traceback_in_locations_limit", 0)
if jax.__version_info__ < (0, 13):  # XLA aborts on a flag that it no longer has.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.register_profile("thorough", deadline=None, max_examples=200, database=None)
settings.load_profile("quick")

# The slow tests in these folders check what jaxq decides and writes, and not what LLVM makes of it.
_UNOPTIMIZED = ("tests/collect/", "tests/io/", "tests/methods/", "tests/planning/")


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("one_quick_case") and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


@pytest.fixture(autouse=True)
def _without_llvm_optimizations(request):
    """This saves a third of such a test's time. The quick tests of the same features still compile as a user's do."""
    is_unoptimized = request.node.nodeid.startswith(_UNOPTIMIZED) and request.node.get_closest_marker("slow")
    jax.config.update("jax_disable_most_optimizations", bool(is_unoptimized))


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxq=jaxq)
