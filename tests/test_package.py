"""The package's contents, and the side effects of importing it."""

import importlib.resources
import subprocess
import sys
import types

import jax
import numpy as np

import lensjax as lj

IMPORT_SCRIPT = """
import os, sys
import jax, optax

initial_state = dict(jax.config.values), dict(os.environ)
import lensjax

assert (dict(jax.config.values), dict(os.environ)) == initial_state
assert not {"matplotlib", "xarray", "sklearn", "equinox"} & set(sys.modules)
# JAX rejects this update after a backend has been initialized.
jax.config.update("jax_num_cpu_devices", 2)
assert jax.device_count("cpu") == 2
"""


def test_import_changes_no_setting_initializes_no_backend_and_loads_no_extra():
    process = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_package_includes_py_typed_marker():
    assert (importlib.resources.files("lensjax") / "py.typed").is_file()


def test_all_lists_every_public_name():
    public_names = {
        name
        for name, value in vars(lj).items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    }
    assert public_names <= set(lj.__all__)
    assert [name for name in lj.__all__ if not hasattr(lj, name)] == []


def test_compilations_fixture_counts_persistent_cache_hits(compilations):
    """Otherwise the tests that expect no compilation would pass vacuously with a warm cache."""
    for expected_count in (1, 2):
        # Each new function misses JAX's in-memory cache, but has the same persistent cache key.
        jax.jit(lambda x: x + 1)(np.float32(0))
        assert len(compilations) == expected_count
