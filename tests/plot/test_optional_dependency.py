"""The behavior of `lensjax.plot` when matplotlib is not installed."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys

sys.modules["matplotlib"] = None
import jax

from lensjax import plot
from tests.plot.kohonen_map import EXAMPLES, build_map_network

model = build_map_network().init(jax.random.key(0))
for metric_fn in (plot.quantization_error, plot.topographic_error):
    print(f"{metric_fn(model, 'map', EXAMPLES):.2f}")
plot.across_seeds([0], [[0]])
"""


def test_matplotlib_is_required_only_for_drawing():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.stdout == "1.00\n0.33\n", process.stderr
    assert "pip install matplotlib" in process.stderr
