"""Published models with their authors' weights, and the digits example that LENS includes."""

import jax
import numpy as np
import pytest

import lensjax as lj
from tests.conformance.descriptions import build_network, load_published_model

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("name", ["rogers", "pmsp-attractor", "pmsp-feedforward"])
def test_published_weights_reproduce_lens_results(reference, name):
    description, network, examples = load_published_model(reference, name)
    model = network.init(jax.random.key(0))
    model = lj.read_weights(reference / "data" / description["weights"], model)
    assert sum(np.count_nonzero(links) for links in model.links.values()) == description["links"]

    expected = description["expected"]["test"]
    result = lj.evaluate(model, examples, record="*")
    assert float(result.error) == pytest.approx(expected["error"], rel=1e-4)
    assert int(result.correct) == pytest.approx(expected["examplesCorrect"], abs=2)
    assert int(result.ticks) == pytest.approx(expected["ticks"], abs=2)
    polarity = lj.polarity.report(result.polarity)
    for group, expected_polarity in expected["polarityPerExample"].items():
        # LENS sums the units sequentially in float32, which drifts by up to 1.4e-4 on these sets.
        unit_polarities = np.ravel(lj.polarity.of(result.outputs[group]))
        assert np.cumsum(unit_polarities, dtype=np.float32)[
            -1
        ] / unit_polarities.size == pytest.approx(expected_polarity, rel=1e-5)
        assert polarity[group] == pytest.approx(unit_polarities.mean(dtype=np.float64), rel=1e-6)
    for group, outputs in expected["finalOutputsOfFirstExample"].items():
        np.testing.assert_allclose(result.outputs[group][0], outputs, atol=1e-4)

    grads = jax.grad(lambda params: lj.loss(model.replace(params=params), examples))(model.params)
    expected_norms = description["expected"]["gradientNorms"]
    actual_norms = {key: np.linalg.norm(grads["weights"][key]) for key in expected_norms}
    assert actual_norms == pytest.approx(expected_norms, rel=1e-4)


def test_lens_compatible_continues_rogers_model_at_published_rate(reference):
    description, _, examples = load_published_model(reference, "rogers")
    description["network"]["settings"]["lensCompatible"] = True
    model = build_network(description).init(jax.random.key(0))
    model = lj.read_weights(reference / "data" / description["weights"], model)
    run = lj.train(model, examples, lj.steepest(0.002), updates=5)
    errors_of_lens = [3523.607, 3530.084, 3531.85, 3537.952, 3535.721]
    np.testing.assert_allclose(run.history["error"], errors_of_lens, rtol=2e-4)


def test_hand_digits_training_matches_lens(reference):
    network = lj.Network(
        groups=[
            lj.Group("input", 64, "INPUT"),
            lj.Group("hidden", 20),
            lj.Group("output", 10, "OUTPUT SOFT_MAX MAX_CRIT"),
        ],
        projections=[lj.connect("input", "hidden"), lj.connect("hidden", "output")],
        rand_range=0.1,
        test_group_crit=1.0,
    )
    train_set, test_set = (
        lj.read_examples(reference / "data" / f"hand-digits.{split}.bex.gz", network)
        for split in ("trn", "tst")
    )
    models = lj.ensemble(network, jax.random.key(0), seeds=5)
    sample_uniform = np.random.RandomState(0).uniform
    weights = {
        name: sample_uniform(-0.1, 0.1, matrix.shape)
        for name, matrix in sorted(models.weights.items())
    }
    run = lj.train(models.replace(weights=weights), train_set, lj.dougs_momentum(0.2), updates=200)
    result = lj.evaluate(run.model, test_set)
    assert int(result.correct.sum()) / (5 * len(test_set)) >= 0.95
    assert 0.66 <= np.mean(lj.polarity.report(result.polarity)["hidden"]) <= 0.71
    # The errors of the LENS program from the same weights. Later updates amplify rounding
    # differences: two builds of LENS end with errors of 3.4 and 4.2 for one of these seeds.
    errors_at_update_60 = [83.59173, 116.2875, 101.1747, 124.9187, 109.6196]
    np.testing.assert_allclose(run.history["error"][:, 59], errors_at_update_60, rtol=1e-4)
