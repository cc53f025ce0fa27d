"""Polarity, against its formula in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj
from lensjax.polarity import init, logistic_cost, merge, of, per_unit, report, reset, update

RANGES = {"output": (-1, 1), "hidden": (0, 1)}
HIDDEN_VALUES = np.random.default_rng(0).uniform(0, 1, (4, 5, 3)).astype(np.float32)
OUTPUT_VALUES = np.random.default_rng(1).uniform(-1, 1, (4, 5, 2)).astype(np.float32)
OUTPUTS = {"hidden": HIDDEN_VALUES, "output": OUTPUT_VALUES}


def compute_reference(y, min_output=0, max_output=1):
    scaled_y = (np.asarray(y, float) - min_output) / (max_output - min_output)
    return scaled_y * np.log2(scaled_y) + (1 - scaled_y) * np.log2(1 - scaled_y) + 1


def approximate_means(hidden=HIDDEN_VALUES, output=OUTPUT_VALUES):
    expected_means = {
        "hidden": compute_reference(hidden).mean(),
        "output": compute_reference(output, -1, 1).mean(),
    }
    return pytest.approx(expected_means, abs=1e-6)


def test_polarity_and_cost_match_formula():
    y = np.linspace(-2, 3, 1001, dtype=np.float32)[1:-1]
    assert_allclose(of(y, -2, 3), compute_reference(y, -2, 3), atol=1e-6)
    assert_allclose(logistic_cost(y, -2, 3), 1 - compute_reference(y, -2, 3), atol=1e-6)
    assert of([-1, 0, 0.5, 1, 2, np.inf]).tolist() == [1, 1, 0, 1, 1, 1]


def test_polarity_is_one_with_zero_derivative_at_bounds():
    max_output = jnp.arange(1.0, 100.0)
    for y in max_output, -max_output / 3:
        assert_array_equal(of(y, -max_output / 3, max_output), 1)
        assert_array_equal(jax.grad(lambda y: of(y, -max_output / 3, max_output).sum())(y), 0)


def test_cost_derivative_is_accurate_across_range():
    near_half = 0.5 + np.linspace(-2e-4, 2e-4, 41)
    y = np.array([1e-37, 1e-9, 0.1, *near_half, 0.9, 1 - 6e-8], np.float32)
    gradient_fn = jax.grad(lambda y: logistic_cost(y).sum())
    assert_allclose(gradient_fn(y), np.log2((1 - y.astype(float)) / y), rtol=1e-6, atol=3e-7)
    assert_array_equal(gradient_fn(jnp.array([0, 1e-45, 1, -1e4, 1e4])), 0)
    assert jax.grad(jax.grad(of))(0.5) == pytest.approx(4 / math.log(2))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_dtype_is_preserved_and_does_not_degrade_mean(dtype):
    with jax.enable_x64():
        y = jnp.asarray(HIDDEN_VALUES * 0.9, dtype)
        assert of(y).dtype == logistic_cost(y).dtype == dtype
        actual = report(update(init(RANGES), {"hidden": y}))["hidden"]
    assert actual == pytest.approx(
        compute_reference(y).mean(), abs=1e-14 if dtype == "float64" else 1e-6
    )


def test_infinite_range_gives_nan():
    assert np.isnan(of([0.0, 0.5], 0, np.inf)).all()


def test_mean_is_weighted_by_observations_not_updates():
    stats = update(init(RANGES), {"hidden": HIDDEN_VALUES[0, 0], "output": OUTPUT_VALUES[0]})
    stats = update(stats, {"hidden": HIDDEN_VALUES[0, 1:]})
    stats = update(stats, {"hidden": HIDDEN_VALUES[1:], "output": OUTPUT_VALUES[1:]})
    stats = update(stats, {"hidden": HIDDEN_VALUES[:0]})
    assert report(stats) == approximate_means()
    assert_allclose(
        per_unit(stats)["hidden"], compute_reference(HIDDEN_VALUES).mean((0, 1)), atol=1e-6
    )


def test_group_order_is_preserved_and_str_matches_lens():
    stats = jax.jit(update)(init(RANGES), {"hidden": 0.25, "output": jnp.ones(2)})
    assert str(stats) == '{"output" 1} {"hidden" 0.188722}'
    assert list(report(stats)) == ["output", "hidden"]
    assert "0.188722" in repr(stats)


@pytest.mark.parametrize(
    "make_groups", [lambda: "hidden", lambda: ["hidden"], lambda: iter(["hidden"])]
)
def test_each_function_accepts_group_selection(make_groups):
    def list_observed_groups(stats):
        return [name for name, mean in report(stats).items() if not math.isnan(mean)]

    empty_stats, updated_stats = init(RANGES), update(init(RANGES), OUTPUTS)
    assert list_observed_groups(empty_stats) == list_observed_groups(reset(updated_stats)) == []
    assert list_observed_groups(update(empty_stats, OUTPUTS, make_groups())) == ["hidden"]
    assert list_observed_groups(merge(empty_stats, updated_stats, make_groups())) == ["hidden"]
    assert list_observed_groups(reset(updated_stats, make_groups())) == ["output"]
    assert (
        list(report(updated_stats, make_groups()))
        == list(per_unit(updated_stats, make_groups()))
        == ["hidden"]
    )


def test_nan_output_propagates_until_reset():
    stats = update(init(RANGES), {"hidden": [0.5, np.nan, 1.0]})
    assert math.isnan(report(update(stats, OUTPUTS))["hidden"])
    assert report(update(reset(stats), OUTPUTS)) == approximate_means()


def test_group_state_supplies_range_and_lesions_and_wildcard_skips_unbounded_groups():
    states = {
        "hidden": lj.pipeline("LOGISTIC").init(3, alive=[True, False, True]),
        "sum": lj.pipeline("EXPONENTIAL").init(3),
        "output": lj.pipeline("TANH").init(2),
    }
    stats = update(init(states), OUTPUTS | {"sum": HIDDEN_VALUES})
    assert report(stats) == approximate_means(HIDDEN_VALUES[..., ::2])
    assert np.isnan(per_unit(stats)["hidden"]).tolist() == [False, True, False]


def test_masks_select_examples_or_units_and_exclude_nan():
    row_mask, unit_mask = HIDDEN_VALUES[..., 0] > 0.5, OUTPUT_VALUES > 0
    padded_outputs = OUTPUTS | {"hidden": np.where(row_mask[..., None], HIDDEN_VALUES, np.nan)}

    def report_with_mask(where):
        return report(update(init(RANGES), padded_outputs, where=where))

    assert report_with_mask(row_mask) == approximate_means(
        HIDDEN_VALUES[row_mask], OUTPUT_VALUES[row_mask]
    )
    assert report_with_mask(row_mask[:, :1] & False) == pytest.approx(
        dict.fromkeys(OUTPUTS, np.nan), nan_ok=True
    )
    assert report_with_mask({"hidden": row_mask, "output": unit_mask}) == approximate_means(
        HIDDEN_VALUES[row_mask], OUTPUT_VALUES[unit_mask]
    )
    first_unit_mask = np.array([[[True, False]]])
    assert report_with_mask({"hidden": row_mask, "output": first_unit_mask}) == approximate_means(
        HIDDEN_VALUES[row_mask], OUTPUT_VALUES[..., 0]
    )


def test_update_and_report_work_in_jit_and_scan():
    @jax.jit
    def report_last_three_ticks(stats):
        def update_tick(stats, tick_inputs):
            tick_index, outputs = tick_inputs
            return update(stats, outputs, where=tick_index > 0), None

        return report(jax.lax.scan(update_tick, reset(stats), (jnp.arange(4), OUTPUTS))[0])

    for stats in init(RANGES), update(init(RANGES), OUTPUTS):
        assert jax.device_get(report_last_three_ticks(stats)) == approximate_means(
            HIDDEN_VALUES[1:], OUTPUT_VALUES[1:]
        )


def test_vmap_statistics_are_separate_until_merged():
    mapped_stats = jax.vmap(lambda outputs: update(init(RANGES), outputs))(OUTPUTS)
    assert_allclose(
        report(mapped_stats)["hidden"], compute_reference(HIDDEN_VALUES).mean((1, 2)), atol=1e-6
    )
    assert report(merge(mapped_stats)) == approximate_means()
    partially_merged_means = report(merge(mapped_stats, groups="hidden"))
    assert partially_merged_means["hidden"] == report(merge(mapped_stats))["hidden"]
    assert_array_equal(partially_merged_means["output"], report(mapped_stats)["output"])


def test_merge_reduces_named_axis():
    def report_across_shards(outputs):
        return report(merge(update(init(RANGES), outputs), axis_name="shard"))

    actual = jax.device_get(jax.vmap(report_across_shards, axis_name="shard")(OUTPUTS))
    for shard in range(4):
        assert {name: values[shard] for name, values in actual.items()} == approximate_means()


@pytest.mark.parametrize("first_update_fn", [update, jax.jit(update)], ids=["sized", "pooled"])
@pytest.mark.parametrize("second_update_fn", [update, jax.jit(update)], ids=["sized", "pooled"])
def test_merge_weights_by_observations_and_matches_groups_by_name(
    first_update_fn, second_update_fn
):
    small_stats = first_update_fn(init(RANGES), {name: y[:1] for name, y in OUTPUTS.items()})
    large_stats = second_update_fn(
        init(dict(reversed(RANGES.items()))), {name: y[1:] for name, y in OUTPUTS.items()}
    )
    assert report(merge(small_stats, large_stats)) == approximate_means()


def repeat_updates(stats, batches, repeat_count):
    def run_epoch(_, stats):
        return jax.lax.scan(lambda stats, y: (update(stats, {"h": y}), None), stats, batches)[0]

    return jax.lax.fori_loop(0, repeat_count, run_epoch, stats)


@pytest.mark.parametrize("group", [(0, 1), (0, 1, 3)])
def test_mean_is_accurate_after_million_single_example_updates(group):
    examples = HIDDEN_VALUES.reshape(20, 3)
    stats = repeat_updates(init({"h": group}), examples, 50_000)
    assert report(stats)["h"] == pytest.approx(compute_reference(examples).mean(), abs=1e-6)


def test_mean_is_accurate_after_ten_billion_observations():
    """The two halves have different means, so the test fails if sum and count both saturate."""
    first_batch, second_batch = np.random.default_rng(0).uniform(
        0.01, [[[0.1]], [[0.9]]], (2, 9973, 4)
    )
    stats, repeat_count = init({"h": (0, 1)}), 126_000
    for y in first_batch, second_batch:
        stats = jax.lax.fori_loop(
            0, repeat_count, lambda _, stats, y=y: update(stats, {"h": y}), stats
        )
    count = 2 * repeat_count * first_batch.size
    expected = compute_reference([first_batch, second_batch]).mean()
    assert count > 1e10
    assert report(stats)["h"] == pytest.approx(expected, abs=1e-6)
    assert report(merge(stats, stats))["h"] == pytest.approx(expected, abs=1e-6)

    # Single observations must accumulate, although each is far below one ulp of the total.
    stats = repeat_updates(stats, np.ones((1, 1), np.float32), 1_000_000)
    assert report(stats)["h"] == pytest.approx((expected * count + 1e6) / (count + 1e6), abs=1e-6)


@pytest.mark.parametrize("shape", [(127, 3), (300_000, 2), (1, 1000), (1_000_000,)])
def test_mean_is_accurate_with_correlated_rounding_errors(shape):
    compute_mean = jax.jit(lambda stats, y: report(update(stats, {"h": y}))["h"])
    for value in np.linspace(1e-4, 0.1, 10, dtype=np.float32):
        actual = compute_mean(init({"h": (0, 1)}), np.full(shape, value))
        assert float(actual) == pytest.approx(compute_reference(value), abs=1e-6)


def test_new_ranges_do_not_recompile(compilations):
    outputs = {"h": jnp.zeros((2, 11))}
    update(init({"h": (0, 1)}), outputs)
    assert compilations
    compilations.clear()
    report(update(update(init({"h": (-1.0, np.int32(3))}), outputs), outputs))
    assert compilations == []


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda stats: init({"h": 1}), r"must be \(min, max\)"),
        (lambda stats: init({"h": (1, 0)}), "must be less than"),
        (lambda stats: init({"h": (0, 1, 0)}), "must be an integer"),
        (lambda stats: of(0.5, 1, 1), "must be less than"),
        (lambda stats: of(0.5, 0, None), "requires a range"),
        (lambda stats: report(stats, "hiden"), "Did you mean 'hidden'"),
        (lambda stats: report(stats, "sum"), "Set its `min_output` and `max_output`"),
        (lambda stats: update(stats, {"hiden": HIDDEN_VALUES}), "Did you mean 'hidden'"),
        (lambda stats: update(stats, {}, "hidden"), "`outputs` has no entry for group 'hidden'"),
        (lambda stats: update(stats, {"hidden": OUTPUT_VALUES}), "has 3 units"),
        (
            lambda stats: update(stats, {"hidden": HIDDEN_VALUES}, where=np.ones(4, bool)),
            "leading axes",
        ),
        (
            lambda stats: update(stats, {"hidden": HIDDEN_VALUES}, where=np.ones((5, 4), bool)),
            "does not broadcast",
        ),
        (
            lambda stats: update(stats, {"hidden": HIDDEN_VALUES}, where={"hiden": True}),
            "Did you mean",
        ),
        (lambda stats: merge(stats), "no leading axis to merge"),
        (lambda stats: merge(stats, stats, axis_name="shard"), "not both"),
        (lambda stats: merge(stats, init({"other": (0, 1)})), "in `other`"),
        (lambda stats: merge(stats, init({"hidden": (0, 1, 4)})), "same size"),
        (lambda stats: per_unit(jax.jit(update)(init(RANGES), OUTPUTS)), r"\(min, max, size\)"),
    ],
)
def test_invalid_arguments_raise(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call(init({"hidden": (0, 1, 3), "sum": lj.GroupState(min_output=0)}))
