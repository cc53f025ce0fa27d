"""Configuration and fixtures for the tests and doctests, which all run under strict promotion."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lensjax as lj

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Directories and modules that always compile with LLVM optimization, as users' programs do.
OPTIMIZED_PATH_PARTS = frozenset({"outputs", "test_polarity.py"})


def pytest_configure(config):
    """Share one persistent compilation cache among xdist workers, subprocesses and later runs."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        if not config.pluginmanager.has_plugin("cacheprovider"):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("jax"))
    min_seconds = os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Child processes read the environment, but this process has already imported JAX.
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", float(min_seconds))


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, lj=lj)


@pytest.fixture(autouse=True, scope="module")
def _configure_module_compilation(request):
    """Disable LLVM optimization in most modules, because compilation dominates their run time."""
    is_optimized = not OPTIMIZED_PATH_PARTS.isdisjoint(request.path.parts[-2:])
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    yield
    jax.clear_caches()  # Thousands of live executables would exhaust the process's memory maps.


@pytest.fixture(autouse=True)
def _apply_optimized_marker(request):
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    if request.node.get_closest_marker("optimized"):
        jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture(scope="session")
def reference():
    """The directory of published models and data, which is not part of this repository."""
    if "LENSJAX_REFERENCE" not in os.environ:
        pytest.skip("set LENSJAX_REFERENCE to the directory of published models and data")
    return Path(os.environ["LENSJAX_REFERENCE"]).resolve()


@pytest.fixture
def compilations():
    """The names of the functions that XLA compiles or loads from the persistent cache."""
    function_names = []

    def record_compilation(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            function_names.append(metadata.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield function_names
    jax.monitoring.unregister_event_duration_listener(record_compilation)
