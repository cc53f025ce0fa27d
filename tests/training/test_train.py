"""`train`: history, batches, stopping, interrupts, callbacks and per-projection settings."""

import io
import signal
import sys
import tracemalloc

import jax
import numpy as np
import pytest

import lensjax as lj
from tests.training.example_networks import (
    KEY,
    NOISY_NETWORK,
    ONE_WEIGHT_NETWORK,
    PERMUTED_BATCH_OPTIONS,
    TARGET_THREE,
    TARGET_TWO,
    TRAIN_SET,
    assert_trees_equal,
    get_weight,
    train_one_weight,
    train_stateful_network,
)

TARGETS_ONE_TO_FIVE = lj.Examples.from_arrays(targets={"output": [[1], [2], [3], [4], [5]]})


def test_history_records_each_batch_before_its_update():
    run = train_one_weight(updates=4)
    assert run.history["error"].tolist() == [4, 1, 0.25, 0.0625]
    assert run.history["ticks"].tolist() == [1] * 4
    assert (get_weight(run), run.updates, run.model.total_updates) == (1.875, 4, 4)
    assert run.reason == "updates"
    assert "0.0625" in repr(run)


def test_zero_updates_change_nothing():
    run = train_one_weight(updates=0)
    assert (get_weight(run), run.updates, run.history["error"].shape) == (0, 0, (0,))
    assert_trees_equal(train_one_weight(run, updates=3), train_one_weight(updates=3))


@pytest.mark.parametrize("update_counts", [(1, 29), (7, 0, 16, 7)])
def test_run_is_identical_when_split_across_calls(update_counts):
    run = None
    for updates in update_counts:
        run = train_stateful_network(run, updates, key=None if run else KEY)
    assert_trees_equal(run, train_stateful_network())


def test_run_depends_on_key_but_not_on_callback():
    assert_trees_equal(
        train_stateful_network(callback=lambda run: None, every=4), train_stateful_network()
    )
    assert not np.any(
        train_stateful_network(key=jax.random.key(1)).history["error"]
        == train_stateful_network().history["error"]
    )


def test_batches_wrap_and_each_set_keeps_its_position():
    def train_and_get_errors(run, examples, updates):
        run = train_one_weight(run, lj.steepest(0), examples, updates=updates, batch_size=2)
        return run, run.history["error"][-updates:].tolist()

    other_examples = lj.Examples.from_arrays(targets={"output": [[10], [20], [30], [40], [50]]})
    run, first_errors = train_and_get_errors(None, TARGETS_ONE_TO_FIVE, 2)
    run, second_errors = train_and_get_errors(run, other_examples, 1)
    run, third_errors = train_and_get_errors(run, TARGETS_ONE_TO_FIVE, 2)
    assert (first_errors, second_errors, third_errors) == (
        [1 + 4, 9 + 16],
        [100 + 400],
        [25 + 1, 4 + 9],
    )


@pytest.mark.parametrize("order", ["PERMUTED", "RANDOMIZED", "PROBABILISTIC"])
def test_random_orders_sample_expected_frequencies(order):
    examples = lj.Examples.from_arrays(targets={"output": [[1], [2], [3]]}, frequency=[1, 0, 3])
    run = train_one_weight(
        None, lj.steepest(0), examples, updates=3000, batch_size=1, order=order, key=KEY
    )
    indices = np.rint(np.sqrt(run.history["error"])).astype(int) - 1
    expected_frequencies = [0.25, 0, 0.75] if order == "PROBABILISTIC" else [1 / 3] * 3
    np.testing.assert_allclose(np.bincount(indices) / 3000, expected_frequencies, atol=0.035)
    epochs = indices.reshape(-1, 3)
    assert len(np.unique(epochs, axis=0)) >= 6
    assert np.all(np.sort(epochs) == [0, 1, 2]) == (order == "PERMUTED")


def test_each_update_samples_new_noise():
    run = lj.train(NOISY_NETWORK.init(KEY), TRAIN_SET, lj.steepest(0), updates=5, key=KEY)
    assert len(set(run.history["error"].tolist())) == 5


def test_last_step_persists_when_optimizer_and_examples_change():
    run = train_one_weight(
        train_one_weight(updates=1), lj.momentum(0.125, 0.5), TARGET_THREE, updates=1
    )
    assert get_weight(run) == 1 + 0.125 * 4 + 0.5 * 1
    assert run.history["error"].tolist() == [4, 4]


def test_continuing_run_requires_explicit_optimizer():
    assert_trees_equal(
        train_one_weight(None, None, updates=2),
        train_one_weight(None, lj.dougs_momentum(), updates=2),
    )
    with pytest.raises(TypeError, match="`optimizer` is required"):
        train_one_weight(train_one_weight(updates=1), None, updates=1)


@pytest.mark.parametrize("stop_at_criterion", [True, False])
def test_training_stops_after_first_error_below_criterion(stop_at_criterion):
    run = train_one_weight(updates=50, criterion=0.25, stop_at_criterion=stop_at_criterion)
    assert (run.reason, run.updates, get_weight(run)) == ("criterion", 4, 1.875)


def test_training_stops_when_all_examples_in_batch_are_correct():
    model = ONE_WEIGHT_NETWORK.init(KEY).set(train_group_crit=0.6)
    run = train_one_weight(model, updates=9)
    assert (run.reason, run.history["correct"].tolist()) == ("criterion", [0, 0, 1])
    assert train_one_weight(model, updates=9, stop_at_criterion=False).updates == 9


def test_batch_without_targets_does_not_stop_training():
    unlabeled_examples = lj.Examples.from_arrays(targets={"output": [[np.nan]]})
    assert train_one_weight(examples=unlabeled_examples, updates=3).updates == 3


def test_run_at_criterion_continues_only_after_change():
    run = train_one_weight(updates=50, criterion=0.5)
    assert_trees_equal(train_one_weight(run, updates=5, criterion=0.5), run)
    assert train_one_weight(run, updates=5, criterion=0.5, polarity=True).updates == 3
    assert train_one_weight(run, updates=5, criterion=0.1).updates == 4
    assert train_one_weight(run.set(error_scale=100), updates=1, criterion=0.5).updates == 4


def test_error_overflow_returns_last_finite_run():
    with pytest.warns(UserWarning, match="The run diverged"):
        run = train_one_weight(None, lj.steepest(512.5), updates=100)
    # The distance to the target is 2 * 1024**n, and its square overflows float32 at n = 7.
    assert (run.reason, run.updates) == ("diverged", 7)
    assert np.isfinite(run.history["error"]).all()
    assert_trees_equal(
        run.replace(reason="updates"), train_one_weight(None, lj.steepest(512.5), updates=7)
    )


@pytest.mark.parametrize("updates", [6, 40])
def test_update_that_overflows_weight_is_reverted(updates):
    with pytest.warns(UserWarning, match="diverged"):
        run = train_one_weight(
            None, lj.steepest(lambda count: 3e38 if count == 5 else 0.01), updates=updates
        )
    assert (run.reason, run.updates) == ("diverged", 5)
    np.testing.assert_allclose(get_weight(run), 2 - 2 * 0.98**5, rtol=1e-5)
    continued_run = train_one_weight(run, lj.steepest(lambda count: 0.01), updates=2)
    assert (continued_run.reason, continued_run.updates) == ("updates", 7)


def test_sigint_returns_resumable_run():
    def send_sigint(run):
        if run.updates == 12:
            signal.raise_signal(signal.SIGINT)

    # A test run in the background may have inherited an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.warns(UserWarning, match="Interrupted.* 12 updates"):
            run = train_stateful_network(callback=send_sigint, every=4)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert run.reason == "interrupted"
    assert_trees_equal(train_stateful_network(run, 18), train_stateful_network())


def test_interrupt_between_callbacks_returns_consistent_run():
    def interrupting_schedule(count):
        if count == 20:
            raise KeyboardInterrupt
        return 0.01

    with pytest.warns(UserWarning, match="Interrupted"):
        run = train_one_weight(
            None, lj.steepest(interrupting_schedule), updates=30, callback=lambda run: None, every=8
        )
    assert 16 <= run.updates <= 20
    uninterrupted_run = train_one_weight(None, lj.steepest(lambda count: 0.01), updates=run.updates)
    assert_trees_equal(run.replace(reason="updates"), uninterrupted_run)


def test_callback_exception_carries_run():
    with pytest.raises(ZeroDivisionError) as exception_info:
        train_one_weight(updates=9, callback=lambda run: 1 / (run.updates - 2), every=1)
    assert exception_info.value.run.history["error"].tolist() == [4, 1]


def test_callback_receives_immutable_snapshots_and_can_stop_training():
    snapshots = []
    run = train_one_weight(
        updates=20, callback=lambda run: snapshots.append(run) or get_weight(run) > 1.9
    )
    assert (run.reason, [snapshot.updates for snapshot in snapshots]) == ("callback", [2, 4, 6])
    assert_trees_equal(snapshots[0], train_one_weight(updates=2))
    assert train_one_weight(updates=4, callback=lambda run: run.updates).reason == "updates"


def test_evaluation_interval_is_preserved_across_calls():
    run = train_one_weight(
        train_one_weight(updates=3, test=TARGET_THREE, every=2),
        updates=2,
        test=TARGET_THREE,
        every=2,
    )
    assert run.tests["update"].tolist() == [2, 4]
    assert run.tests["error"].tolist() == [1.5**2, 1.125**2]
    assert run.to_xarray().test_error.sel(test_update=4) == 1.125**2


def test_polarity_is_tracked_per_update_and_cumulatively():
    model = NOISY_NETWORK.init(KEY).set("hidden", noise_range=0)

    def train(model_or_run, updates, **options):
        return lj.train(
            model_or_run, TRAIN_SET, lj.steepest(0.5), updates=updates, key=KEY, **options
        )

    runs = [train(model, 1)]
    assert runs[0].polarity is None
    for _ in range(2):
        runs.append(train(runs[-1], 1, polarity="example"))
    expected = [
        lj.polarity.report(lj.evaluate(run.model, TRAIN_SET, key=KEY).polarity)["output"]
        for run in runs[:2]
    ]
    run = train(runs[-1], 1)
    np.testing.assert_allclose(run.history["polarity"]["output"], [np.nan, *expected, np.nan], 1e-5)
    np.testing.assert_allclose(lj.polarity.report(run.polarity)["output"], np.mean(expected), 1e-5)


def test_projection_learning_rate_overrides_group_and_can_be_per_link():
    def compute_steps(model):
        run = lj.train(model, TRAIN_SET, lj.steepest(1.0), updates=1, key=KEY)
        return jax.tree.map(np.subtract, run.model.weights, model.weights)

    model, rates = NOISY_NETWORK.init(KEY), np.linspace(0, 1, 18).reshape(6, 3)
    unscaled_steps = compute_steps(model)
    model = model.set("hidden", learning_rate=0.5).set("sparse", learning_rate=0.25)
    actual_steps = compute_steps(model.set("hidden->output", learning_rate=rates))
    scales = {"bias->hidden": 0.5, "input->hidden": 0.25, "hidden->output": rates}
    for name, step in unscaled_steps.items():
        np.testing.assert_allclose(actual_steps[name], step * scales.get(name, 1), atol=1e-6)


def test_momentum_uses_step_after_clipping_to_bounds():
    optimizer = lj.momentum(0.25, 0.5)
    run = train_one_weight(ONE_WEIGHT_NETWORK.init(KEY).set(max_weight=0.5), optimizer, updates=1)
    assert get_weight(run) == 0.5
    assert (
        get_weight(train_one_weight(run.set(max_weight=None), optimizer, updates=1))
        == 0.5 + 0.75 + 0.25
    )


def test_run_can_continue_in_float64():
    initial_run = train_stateful_network(updates=2)
    with jax.enable_x64():
        run = train_stateful_network(initial_run, 1)
    assert (
        run.polarity.accumulators[0].total.dtype == run.carry["hidden"].output.dtype == np.float64
    )
    assert run.updates == 3


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


NotebookStream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})


@pytest.mark.parametrize(
    ("stream_class", "progress", "is_shown"),
    [
        (TerminalStream, None, True),
        (NotebookStream, None, True),
        (io.StringIO, None, False),
        (io.StringIO, True, True),
        (TerminalStream, False, False),
    ],
)
def test_progress_bar_visibility_depends_on_stream_and_option(
    monkeypatch, capsys, stream_class, progress, is_shown
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", output := stream_class())
        train_one_weight(updates=3, progress=progress)
    text = output.getvalue()
    assert ("3/3" in text and "error=0.25" in text) if is_shown else text == ""
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("overrides", "exception_type", "message"),
    [
        ({"model": NOISY_NETWORK}, TypeError, r"make one with net\.init"),
        ({"examples": np.eye(4)}, TypeError, "from_arrays"),
        (
            {"examples": lj.Examples.from_arrays({"input": np.eye(4)})},
            ValueError,
            "no targets for group",
        ),
        ({"test": TARGET_TWO}, ValueError, "'output' has 3 units"),
        ({"optimizer": 0.1}, TypeError, "`optimizer` must be an optax"),
        ({"optimizer": lj.momentum}, TypeError, "`optimizer` must be an optax"),
        ({"updates": -1}, ValueError, "`updates` must be"),
        ({"updates": 1e3}, ValueError, "`updates` must be"),
        ({"batch_size": 0}, ValueError, "`batch_size` must be"),
        ({"every": 0}, ValueError, "`every` must be"),
        ({"checkpoint_seconds": np.nan}, ValueError, "`checkpoint_seconds` must be"),
        ({"checkpoint_seconds": -1}, ValueError, "`checkpoint_seconds` must be"),
        ({"checkpoint": True}, TypeError, "`checkpoint` must be"),
        ({"callback": 5}, TypeError, "`callback` must be"),
        ({"criterion": np.nan}, ValueError, "`criterion` must be"),
        ({"criterion": "1"}, ValueError, "`criterion` must be"),
        ({"stop_at_criterion": "no"}, ValueError, "`stop_at_criterion` must be"),
        ({"progress": "off"}, ValueError, "`progress` must be"),
        ({"mesh": 2}, TypeError, "`mesh` must be"),
        ({"schedules": abs}, TypeError, "`schedules` must be"),
        ({"order": "PERMUTE"}, ValueError, "PERMUTED"),
        ({"key": None}, ValueError, "'hidden' is noisy"),
        ({"key": 0}, TypeError, "one JAX key"),
        ({"polarity": "always"}, ValueError, "value of `polarity`"),
        ({"schedules": {"hidden.gian": abs}}, ValueError, "Did you mean 'gain'"),
        ({"schedules": {"learning_rate": abs}}, ValueError, "belongs to the optimizer"),
        ({"schedules": {"gain": 2}}, ValueError, "must be a function"),
        ({"schedules": {"rand_range": abs}}, ValueError, "only when a model is made"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_write(
    tmp_path, overrides, exception_type, message
):
    arguments = {
        "model": NOISY_NETWORK.init(KEY),
        "examples": TRAIN_SET,
        "updates": 1,
        "checkpoint": tmp_path / "run.npz",
        **PERMUTED_BATCH_OPTIONS,
    }
    with pytest.raises(exception_type, match=message):
        lj.train(**arguments | overrides)
    assert not (tmp_path / "run.npz").exists()


def test_train_is_rejected_under_jit():
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda model: train_one_weight(model, updates=1))(ONE_WEIGHT_NETWORK.init(KEY))


def test_packed_recurrent_projections_keep_separate_settings_and_momentum():
    """In a continuous network, projections between groups of equal types share one matrix."""
    hidden_names, target_names = ["left", "right"], ["left", "right", "output"]
    network = lj.Network(
        [
            lj.Group("input", 4, "INPUT"),
            *(lj.Group(name, 3) for name in hidden_names),
            lj.Group("output", 3, "OUTPUT"),
        ],
        [
            lj.connect("input", hidden_names),
            lj.connect(hidden_names, target_names, "RANDOM", strength=0.7),
        ],
        type="CONTINUOUS",
        ticks_per_interval=4,
    )
    model = lj.freeze(network.init(KEY), "left->right").set(
        "left", learning_rate=0.5, momentum=0.25
    )
    model = lj.lesion_units(model.set("right->output", weight_decay=0.125), "right", units=[1])
    run, last_steps = lj.Run(model), dict.fromkeys(model.weights, 0)
    for _ in range(3):
        before = jax.device_get(run.model.weights)
        grads = jax.grad(lambda weights: lj.loss(model.replace(weights=weights), TRAIN_SET))(before)
        run = lj.train(run, TRAIN_SET, lj.momentum(0.1, 0.9), updates=1)
        for name, weights in before.items():
            learning_rate, momentum = (0.5, 0.25) if name.endswith("left") else (0.1, 0.9)
            weight_decay = 0.125 * (name == "right->output")
            last_steps[name] = (
                -learning_rate * np.asarray(grads[name])
                + momentum * last_steps[name]
                - weight_decay * weights
            )
            np.testing.assert_allclose(
                run.model.weights[name], weights + last_steps[name], atol=1e-5
            )


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_continued_run_keeps_batch_size_and_order(tmp_path, is_reloaded):
    def train(model_or_run, updates, **options):
        return train_one_weight(
            model_or_run, lj.steepest(0.01), TARGETS_ONE_TO_FIVE, updates=updates, **options
        )

    run = train(None, 4, **PERMUTED_BATCH_OPTIONS)
    if is_reloaded:
        lj.save(tmp_path / "run.npz", run)
        run = lj.load(tmp_path / "run.npz")
    assert_trees_equal(train(run, 4), train(None, 8, **PERMUTED_BATCH_OPTIONS))
    run = train(run, 1, batch_size=None)
    assert (run.history["ticks"][-1], run.order) == (5, "PERMUTED")
    assert train_one_weight(run, updates=1).history["ticks"][-1] == len(TARGET_TWO)


def test_call_does_not_copy_or_scan_history():
    length, peak_bytes = 500_000, []
    series = dict.fromkeys(("error", "cost", "correct", "ticks"), np.ones(length, np.float32))
    tests = series | {"update": np.arange(1, length + 1)}
    run = lj.Run(ONE_WEIGHT_NETWORK.init(KEY), history=series, tests=tests)
    for _ in range(3):
        tracemalloc.start()
        try:
            run = train_one_weight(run.set(error_scale=1), updates=1, test=TARGET_TWO)
            assert run.updates == length + len(peak_bytes) + 1
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peak_bytes[-1] < length


def test_branches_of_run_keep_separate_histories():
    options = {"updates": 1, "test": TARGET_TWO}
    run = train_one_weight(train_one_weight(**options), **options)
    branches = [
        train_one_weight(run, lj.steepest(0.25), TARGET_TWO, **options),
        train_one_weight(run, lj.steepest(0.5), TARGET_THREE, **options),
    ]
    branches.append(train_one_weight(branches[0], **options))
    errors = [branch.history["error"].tolist() for branch in (run, *branches)]
    assert errors == [[4, 1], [4, 1, 0.25], [4, 1, 2.25], [4, 1, 0.25, 0.0625]]
    assert [branch.tests["error"][2] for branch in branches[:2]] == [0.0625, 1]
    assert [branch.updates for branch in (run, *branches)] == [2, 3, 3, 4]
    with pytest.raises(ValueError, match="read-only"):
        run.history["error"][0] = 0


def test_printed_run_states_update_of_last_test():
    run = train_one_weight(updates=150, test=TARGET_TWO, every=137)
    assert "test error at update 137" in str(run)


def test_to_xarray_rejects_axis_or_sweep_named_like_variable():
    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={"error_scale": [1, 2]})
    result = lj.evaluate(models, TARGET_TWO, record=["output"])
    mapped_result = jax.tree.map(lambda leaf: np.asarray(leaf)[None], result)
    assert mapped_result.to_xarray(level=[10]).level.values.tolist() == [10]
    for name in ("seed", "error", "name", "example", "member", "error_scale", "output.unit"):
        with pytest.raises(ValueError, match=f"axis name '{name}'"):
            mapped_result.to_xarray(**{name: [10]})
    run = lj.Run(models.replace(swept={"reason": np.arange(2)}))
    with pytest.raises(ValueError, match="swept setting 'reason'"):
        run.to_xarray()
