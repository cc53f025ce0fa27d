"""A demo that measures the effect of input noise and LOGISTIC_COST on hidden-unit polarity."""

import jax
import numpy as np

import lensjax as lj

SEED_COUNT, UPDATE_COUNT = 8, 1500
CONDITIONS = {
    "plain": {"noise_range": 0.0, "output_cost_strength": 0.0},
    "input noise": {"noise_range": 1.0, "output_cost_strength": 0.0},
    "LOGISTIC_COST": {"noise_range": 0.0, "output_cost_strength": 0.05},
}


def main() -> None:
    """Train an 8-5-8 encoder in each condition, and print its error and polarity."""
    network = lj.Network(
        groups=[
            lj.Group("input", 8, "INPUT"),
            lj.Group("hidden", 5, "IN_NOISE LOGISTIC LOGISTIC_COST"),
            lj.Group("output", 8, "OUTPUT STANDARD_CRIT"),
        ],
        projections=[lj.connect("input", "hidden"), lj.connect("hidden", "output")],
    )
    examples = lj.Examples.from_arrays({"input": np.eye(8)}, {"output": np.eye(8)})
    key = jax.random.key(0)
    models = lj.ensemble(network, key, seeds=SEED_COUNT)
    print(
        f"An 8-5-8 encoder after {UPDATE_COUNT:,} updates, over {SEED_COUNT} seeds, "
        "tested without noise:"
    )
    for condition, settings in CONDITIONS.items():
        # Conditions differ only in numeric settings, so they share one compilation.
        optimizer = lj.dougs_momentum(0.05)
        run = lj.train(models.set(**settings), examples, optimizer, updates=UPDATE_COUNT, key=key)
        result = lj.evaluate(run.model.set(noise_range=0), examples, key=key)
        assert result.polarity is not None
        print(f"\n{condition}: error {result.error.mean():.3f}")
        print(f"  polarity {lj.polarity.merge(result.polarity)}")


if __name__ == "__main__":
    main()
