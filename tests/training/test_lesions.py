"""Lesions, freezing and weight noise."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax.network.model import find_trainable_gains
from tests.training.example_networks import KEY, NOISY_NETWORK, TRAIN_SET, assert_trees_equal

WIDE_NETWORK = lj.Network(
    [lj.Group("a", 100, "INPUT"), lj.Group("b", 100), lj.Group("c", 2000)],
    [lj.connect("a", "b", "RANDOM", strength=0.5, name="forward"), lj.connect("b", "b")],
)
OTHER_KEY = jax.random.key(1)


def train_briefly(model_or_run):
    return lj.train(model_or_run, TRAIN_SET, lj.momentum(0.2, 0.9, 0.01), updates=5, key=KEY)


def find_changed_projections(before, after):
    return {key for key, weights in before.weights.items() if np.any(weights != after.weights[key])}


@pytest.mark.parametrize("proportion", [0, 0.3, 1])
def test_proportion_of_remaining_links_is_removed(proportion):
    # The lesion must be independent of the connectivity, although both use the same key.
    model = jax.device_get(WIDE_NETWORK.init(KEY))
    lesioned = jax.device_get(lj.lesion_links(model, "forward", proportion, key=KEY))
    before, after = model.links["a->b"], lesioned.links["a->b"]
    assert 1 - after.sum() / before.sum() == pytest.approx(proportion, rel=0.07)
    assert not np.any(after & ~before)
    assert np.array_equal(lesioned.weights["a->b"], np.where(after, model.weights["a->b"], 0))


def test_group_name_selects_all_incoming_projections():
    model = WIDE_NETWORK.init(KEY)
    assert find_changed_projections(model, lj.lesion_links(model, "b", 0.3, key=KEY)) == {
        "bias->b",
        "a->b",
        "b->b",
    }
    assert find_changed_projections(model, lj.lesion_links(model, "forward", 0.3, key=KEY)) == {
        "a->b"
    }
    assert_trees_equal(model, WIDE_NETWORK.init(KEY))


def test_same_key_gives_nested_lesions_and_lesions_accumulate():
    def lesion_and_get_mask(model, proportion, key):
        model = lj.lesion_units(model, "c", proportion, key=key)
        return model, np.asarray(model.alive["c"])

    model = WIDE_NETWORK.init(KEY)
    (lesioned, mild_mask), (_, severe_mask) = (
        lesion_and_get_mask(model, 0.2, KEY),
        lesion_and_get_mask(model, 0.5, KEY),
    )
    assert not np.any(severe_mask & ~mild_mask)
    alive_fractions = [
        mild_mask.mean(),
        severe_mask.mean(),
        lesion_and_get_mask(lesioned, 0.5, OTHER_KEY)[1].mean(),
    ]
    np.testing.assert_allclose(alive_fractions, [0.8, 0.5, 0.4], atol=0.04)


def test_links_and_units_accept_indices_or_masks():
    model, mask = NOISY_NETWORK.init(KEY), np.zeros((6, 3), bool)
    mask[0, 2] = mask[5, 1] = True
    by_indices = lj.lesion_links(model, "hidden->output", links=[(0, 2), (5, 1)])
    assert np.array_equal(by_indices.links["hidden->output"], ~mask)
    assert_trees_equal(lj.lesion_links(model, "hidden->output", links=mask), by_indices)
    assert_trees_equal(lj.lesion_links(model, "hidden->output", links=[]), model)
    by_mask = lj.lesion_units(model, "hidden", units=mask.any(1))
    assert_trees_equal(by_mask, lj.lesion_units(model, "hidden", units=[0, 5]))


def test_lesioned_unit_has_zero_output_and_no_error():
    lesioned = lj.lesion_units(NOISY_NETWORK.init(KEY), ["hidden", "output"], units=[1])
    result = jax.device_get(lj.evaluate(lesioned, TRAIN_SET, record=["hidden", "output"], key=KEY))
    assert np.flatnonzero(~result.outputs["hidden"].any(0)).tolist() == [1]
    residuals = result.outputs["output"] - TRAIN_SET.targets["output"].to_array()
    np.testing.assert_allclose(
        result.error, np.sum(np.asarray(residuals)[:, [0, 2]] ** 2), rtol=1e-5
    )


def test_retraining_with_momentum_preserves_lesions():
    lesioned = lj.lesion_links(train_briefly(NOISY_NETWORK.init(KEY)), "output", 0.5, key=KEY)
    lesioned = lj.lesion_units(lesioned, "hidden", units=[2])
    run = train_briefly(lesioned)
    before, after = jax.device_get((lesioned.model, run.model))
    links = before.links["hidden->output"]
    assert run.updates == 10 and 0 < links.sum() < links.size
    assert_trees_equal((after.links, after.alive), (before.links, before.alive))
    assert np.array_equal(after.weights["hidden->output"] != 0, links)
    has_changed = after.weights["bias->hidden"] != before.weights["bias->hidden"]
    assert has_changed[0].tolist() == [True, True, False, True, True, True]


def test_retraining_with_another_proportion_does_not_recompile(compilations):
    model = NOISY_NETWORK.init(KEY)
    train_briefly(lj.lesion_links(model, "output", 0.5, key=KEY))
    compilations.clear()
    train_briefly(lj.lesion_links(model, "output", np.float64(0.25), key=OTHER_KEY))
    assert compilations == []


def test_freeze_and_thaw_select_trainable_projections():
    run = train_briefly(NOISY_NETWORK.init(KEY))
    assert find_changed_projections(run.model, train_briefly(lj.freeze(run, "hidden")).model) == {
        "bias->output",
        "hidden->output",
    }
    thawed_run = lj.thaw(lj.freeze(run), "sparse")
    assert find_changed_projections(run.model, train_briefly(thawed_run).model) == {"input->hidden"}


@pytest.mark.parametrize("where", ["*", ["output", "input"]])
def test_freeze_and_thaw_of_groups_include_adaptive_gains(where):
    def find_trainable_groups(model):
        return [name for name, mask in find_trainable_gains(model).items() if mask.any()]

    groups = [
        lj.Group("input", 1, "INPUT SOFT_CLAMP ADAPTIVE_GAIN"),
        lj.Group("output", 1, "ADAPTIVE_GAIN"),
    ]
    model = lj.Network(groups, [lj.connect("input", "output")]).init(KEY)
    frozen_model = lj.freeze(model, where)
    assert find_trainable_groups(frozen_model) == []
    assert find_trainable_groups(lj.thaw(frozen_model, where)) == ["input", "output"]
    assert find_trainable_groups(lj.thaw(frozen_model, "input->output")) == []
    assert find_trainable_groups(lj.freeze(model, "input")) == ["output"]
    assert find_trainable_groups(lj.freeze(model, "input->output")) == ["input", "output"]


def test_lesion_masks_are_those_of_first_release():
    groups = [lj.Group("input", 4, "INPUT"), lj.Group("output", 6)]
    model = lj.Network(groups, [lj.connect("input", "output")]).init(KEY)
    np.testing.assert_array_equal(
        lj.lesion_links(model, "input->output", 0.5, key=KEY).links["input->output"],
        [[1, 1, 0, 0, 1, 1], [0, 0, 1, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, 0, 0, 0, 1, 1]],
    )
    alive = lj.lesion_units(model, "output", 0.5, key=KEY).alive["output"]
    np.testing.assert_array_equal(alive, [1, 1, 0, 0, 1, 1])


def test_set_of_groups_is_lesioned_in_sorted_order():
    model = NOISY_NETWORK.init(KEY)
    names = ["hidden", "input", "output"]
    assert_trees_equal(*(lj.lesion_units(model, x, 0.5, key=KEY) for x in (set(names), names)))


def test_weight_noise_is_independent_of_lesions_and_between_projections():
    model = jax.device_get(lj.lesion_links(WIDE_NETWORK.init(KEY), "b->b", 0.3, key=KEY))

    def sample_noise(where, name):
        noisy_model = lj.add_weight_noise(model, where, 1.0, key=KEY)
        return np.asarray(noisy_model.weights[name]) - model.weights[name]

    lateral_noise = sample_noise("b->b", "b->b")
    samples = lateral_noise[model.links["b->b"]]
    np.testing.assert_allclose([samples.mean(), samples.std()], [0, 1], atol=0.05)
    assert (
        abs(np.corrcoef(lateral_noise.ravel(), sample_noise("a->b", "a->b").ravel())[0, 1]) < 0.05
    )
    np.testing.assert_allclose(sample_noise("*", "b->b"), lateral_noise, atol=1e-5)


@pytest.mark.parametrize("apply_lesion", [lj.lesion_links, lj.lesion_units, lj.add_weight_noise])
def test_members_with_equal_seed_and_swept_values_are_rejected(apply_lesion):
    models = lj.ensemble(NOISY_NETWORK, KEY, sweep={"gain": [1, 2]})
    apply_lesion(models, "hidden", 0.5, key=KEY)
    stacked_models = jax.tree.map(lambda *leaves: np.stack(leaves), *[NOISY_NETWORK.init(KEY)] * 2)
    for duplicates in (stacked_models, jax.tree.map(lambda x: np.asarray(x)[[1, 1]], models)):
        with pytest.raises(ValueError, match="Members 0 and 1 have the same `seed`"):
            apply_lesion(duplicates, "hidden", 0.5, key=KEY)


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
@pytest.mark.parametrize(
    "draw",
    [
        NOISY_NETWORK.init,
        lambda key: lj.ensemble(NOISY_NETWORK, key),
        lambda key: lj.lesion_units(NOISY_NETWORK.init(KEY), "hidden", 0.5, key=key),
        lambda key: lj.add_weight_noise(NOISY_NETWORK.init(KEY), "hidden", 0.5, key=key),
        lambda key: lj.batch_indices(TRAIN_SET, 0, order="PERMUTED", key=key),
        lambda key: lj.evaluate(NOISY_NETWORK.init(KEY), TRAIN_SET, key=key),
        lambda key: lj.train(NOISY_NETWORK.init(KEY), TRAIN_SET, updates=1, key=key),
    ],
)
def test_key_types_other_than_threefry_are_rejected(draw, implementation):
    with pytest.raises(ValueError, match=f"`key` must be of type .* got '{implementation}'"):
        draw(jax.random.key(0, impl=implementation))


@pytest.mark.parametrize(
    ("noise", "deviation"),
    [
        ("additive_gaussian", 0.2),
        ("additive_uniform", 0.2 / 3**0.5),
        ("multiplicative_gaussian", 0.2),
    ],
)
def test_weight_noise_affects_only_existing_links(noise, deviation):
    model = jax.device_get(WIDE_NETWORK.init(KEY))
    noisy_model = jax.device_get(lj.add_weight_noise(model, "forward", 0.2, key=KEY, noise=noise))
    links, before, after = model.links["a->b"], model.weights["a->b"], noisy_model.weights["a->b"]
    assert find_changed_projections(model, noisy_model) == {"a->b"} and not after[~links].any()
    samples = (after - before)[links] / (before[links] if "multiplicative" in noise else 1)
    assert samples.std() == pytest.approx(deviation, rel=0.04)
    assert abs(np.corrcoef(samples, before[links])[0, 1]) < 0.06


@pytest.mark.parametrize("apply_lesion", [lj.lesion_links, lj.lesion_units, lj.add_weight_noise])
def test_member_is_lesioned_like_single_model(apply_lesion):
    copies = jax.tree.map(lambda leaf: np.stack([leaf] * 2), NOISY_NETWORK.init(KEY))
    copies = copies.replace(seed=np.int32([0, 1]))
    lesioned = apply_lesion(copies, "hidden", 0.5, key=KEY)
    assert_trees_equal(
        lesioned.member(1), apply_lesion(copies.member(1), "hidden", 0.5, key=KEY), atol=1e-6
    )
    assert any(
        np.any(leaf[0] != leaf[1]) for leaf in jax.tree.leaves((lesioned.params, lesioned.alive))
    )


def test_levels_and_repeats_compile_once_and_are_labeled(compilations):
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=2)
    levels, keys = np.float32([0, 0.1, 0.6]), jax.random.split(KEY, 4)

    def run_trial(models, level, key):
        return lj.evaluate(lj.lesion_links(models, "output", level, key=key), TRAIN_SET, key=key)

    @jax.jit
    def run_study(models):
        run_repeats = jax.vmap(run_trial, (None, None, 0))
        return jax.lax.map(lambda level: run_repeats(models, level, keys), levels)

    compilations.clear()
    result = run_study(models)
    dataset = result.to_xarray(level=levels, repeat=range(4))
    assert len(compilations) == 1
    assert dataset.error.dims == ("level", "repeat", "member", "example")
    assert dataset.level.values.tolist() == [0, 0.1, 0.6]
    assert dataset.name.values.tolist() == TRAIN_SET.names
    expected_errors = run_trial(models.member(1), 0.6, keys[2]).example_error
    np.testing.assert_allclose(
        dataset.error.sel(level=0.6, repeat=2, member=1), expected_errors, atol=1e-5
    )
    with pytest.raises(ValueError, match="2 mapped axes, and 1 were named"):
        result.to_xarray(level=levels)


def test_training_ensemble_with_extra_mapped_axis_is_rejected():
    models = jax.tree.map(
        lambda leaf: np.stack([leaf] * 3), lj.ensemble(NOISY_NETWORK, KEY, seeds=2)
    )
    with pytest.raises(ValueError, match="one member axis"):
        train_briefly(models)


@pytest.mark.parametrize(
    ("apply_lesion", "names", "arguments", "message"),
    [
        (lj.lesion_units, "hiden", {"units": [0]}, "Did you mean 'hidden'"),
        (lj.lesion_units, "hidden", {}, "either `proportion`"),
        (lj.lesion_units, "hidden", {"proportion": 0.1, "units": [0]}, "either `proportion`"),
        (lj.lesion_units, "hidden", {"proportion": 0.1}, "give key"),
        (
            lj.lesion_units,
            "hidden",
            {"proportion": 30, "key": KEY},
            "`proportion` must be a scalar in",
        ),
        (
            lj.lesion_units,
            "hidden",
            {"proportion": [0.1, 0.2], "key": KEY},
            "`proportion` must be a scalar in",
        ),
        (lj.lesion_units, "hidden", {"units": [6]}, "out of range"),
        (lj.lesion_units, "hidden", {"units": [0.5]}, "integer indices"),
        (lj.lesion_units, "hidden", {"units": [0, 0, 0, 1, 1, 1]}, "`units` must not repeat"),
        (lj.lesion_units, "hidden", {"units": [[2], [4]]}, "`units` must be .* one list"),
        (lj.lesion_links, "sparse", {"links": [(0, 1), (0, 1)]}, "`links` must not repeat"),
        (lj.lesion_links, "sparse", {"links": [[(0, 1)], [(1, 1)]]}, "`links` must be .* pairs"),
        (lj.lesion_links, "sparse", {"links": [0, 1, 2, 3]}, "`links` must be .* pairs"),
        (lj.lesion_units, "hidden", {"units": [True]}, "must have shape"),
        (lj.lesion_links, "input", {"proportion": 0.1, "key": KEY}, "No projection leads"),
        (lj.lesion_links, "sparse", {"links": [(4, 0)]}, "out of range"),
        (lj.add_weight_noise, "sparse", {"noise_range": -1, "key": KEY}, "must be at least 0"),
        (lj.add_weight_noise, "sparse", {"noise_range": 1, "key": KEY, "noise": "pink"}, "pink"),
    ],
)
def test_invalid_lesion_arguments_are_rejected(apply_lesion, names, arguments, message):
    with pytest.raises(ValueError, match=message):
        apply_lesion(NOISY_NETWORK.init(KEY), names, **arguments)
