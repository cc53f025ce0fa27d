"""In an environment without extras, check that each optional feature names its dependency."""

import unittest

import jax

import lensjax as lj
from lensjax import plot

model = lj.Network([lj.Group("hidden", 1)]).init(jax.random.key(0))
test_case = unittest.TestCase()
with test_case.assertRaisesRegex(ModuleNotFoundError, "pip install xarray"):
    lj.Run(model).to_xarray()
with test_case.assertRaisesRegex(ModuleNotFoundError, "pip install matplotlib"):
    plot.network(model)
