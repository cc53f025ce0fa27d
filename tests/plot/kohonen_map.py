"""A Kohonen map with known distances, shared by the tests of map plots and map metrics."""

import numpy as np

import lensjax as lj

# Two rows of four units. Units 0 and 5 are diagonal neighbors. Units 4 and 7 are adjacent only on
# a periodic map.
WEIGHTS = np.array([(0, 0), (10, 0), (20, 0), (22, 0), (0, 30), (0, 3), (20, 10), (4, 30)], float)
# The two nearest units are 0 and 5, 2 and 3, and 4 and 7. The nearest is at 1, 0.5 and 1.5.
POINTS = np.array([(0, 1), (20.5, 0), (1.5, 30)])
EXAMPLES = lj.Examples.from_arrays({"in": [POINTS[:2], POINTS[2:]]})


def build_map_network(weights=WEIGHTS, types="DISTANCE KOHONEN -BIASED", **settings):
    groups = [
        lj.Group("in", weights.shape[1], "INPUT"),
        lj.Group("map", 8, types, num_columns=4, **settings),
    ]
    return lj.Network(groups, [lj.connect("in", "map", weights=weights.T)], intervals=2)
