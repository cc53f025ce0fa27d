"""Writing, resuming and rejecting checkpoints."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lensjax as lj
from tests.training.example_networks import (
    KEY,
    ONE_WEIGHT_NETWORK,
    TARGET_THREE,
    TARGET_TWO,
    TEST_SET,
    TRAIN_SET,
    assert_trees_equal,
    build_noisy_network,
    get_weight,
    train_one_weight,
    train_stateful_network,
    train_sweep,
)
from tests.training.subprocess_jobs import FILE_SIZE_LIMIT, run_jobs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.mark.slow
def test_run_killed_twice_equals_uninterrupted_run(path):
    assert run_jobs(["train_until_killed", path, 8, "training"]) == [-signal.SIGKILL]
    assert lj.load(path).updates == 7
    assert run_jobs(["train_until_killed", path, 20, "writing"]) == [-signal.SIGKILL]
    partial_file_sizes = [file.stat().st_size for file in path.parent.iterdir() if file != path]
    assert partial_file_sizes == [FILE_SIZE_LIMIT]
    seen_updates = []
    run = train_stateful_network(
        checkpoint=path, callback=lambda run: seen_updates.append(run.updates), every=1
    )
    assert seen_updates == list(range(20, 31))
    assert_trees_equal(run, train_stateful_network())
    assert_trees_equal(lj.load(path), run)


def test_finished_checkpoint_is_returned_and_can_be_extended(tmp_path):
    path, options = tmp_path / "runs" / "hub", {"test": TEST_SET, "every": 2, "criterion": 1.6}
    runs = train_sweep(checkpoint=path, **options)
    assert_trees_equal(train_sweep(checkpoint=f"{path}.npz", callback=pytest.fail, **options), runs)
    extended_runs = train_sweep(checkpoint=path, updates=14, **options)
    assert_trees_equal(extended_runs, train_sweep(updates=14, **options))
    with pytest.raises(ValueError, match="contains 14 updates, more than the 10"):
        train_sweep(checkpoint=path, **options)


def test_second_phase_counts_updates_from_its_start(path):
    first_phase = lj.train(ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO, lj.steepest(0.25), updates=3)
    optimizer = lj.steepest(lambda count: {3: 0.1, 4: 0.2, 5: 0.3}[count])
    for updates in (1, 3):
        run = lj.train(first_phase, TARGET_TWO, optimizer, updates=updates, checkpoint=path)
    assert_trees_equal(run, lj.train(first_phase, TARGET_TWO, optimizer, updates=3))


@pytest.mark.parametrize(("interrupted_phase", "saved_updates"), [("first", 7), ("second", 14)])
def test_two_phase_script_resumes_after_interrupt(tmp_path, interrupted_phase, saved_updates):
    def run_script(callbacks):
        run = None
        for phase, updates in {"first": 10, "second": 20}.items():
            options = {"checkpoint": tmp_path / phase, "callback": callbacks.get(phase), "every": 7}
            run = train_stateful_network(run, updates, **options)
            if run.reason == "interrupted":
                break
        return run

    def raise_interrupt(run):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Interrupted"):
        run_script({interrupted_phase: raise_interrupt})
    assert lj.load(tmp_path / f"{interrupted_phase}.npz").updates == saved_updates
    assert_trees_equal(run_script({}), train_stateful_network())


@pytest.mark.parametrize(
    "optimizer",
    [
        lj.momentum(lambda count: 0.1 / (1 + count)),
        optax.chain(lj.momentum(lambda count: 0.1 / (1 + count))),
        optax.inject_hyperparams(optax.sgd)(lambda count: 0.1 / (1 + count)),
    ],
)
def test_finished_two_phase_script_is_restored_without_training(tmp_path, optimizer):
    def run_script(callback=None):
        run = ONE_WEIGHT_NETWORK.init(KEY)
        for phase in "ab":
            run = lj.train(
                run,
                TARGET_TWO,
                optimizer,
                updates=3,
                checkpoint=tmp_path / phase,
                callback=callback,
            )
        return run

    expected = run_script()
    assert_trees_equal(run_script(callback=pytest.fail).model, expected.model)


def test_run_stopped_by_callback_resumes_only_if_callback_allows(path):
    def train(callback):
        optimizer, model = lj.steepest(0.25), ONE_WEIGHT_NETWORK.init(KEY)
        return lj.train(
            model, TARGET_TWO, optimizer, updates=10, callback=callback, checkpoint=path
        )

    stopped_run = train(lambda run: get_weight(run) > 1.6)
    assert stopped_run.updates == 3
    assert_trees_equal(train(lambda run: get_weight(run) > 1.6), stopped_run)
    assert train(lambda run: False).updates == 10


def train_with_defaults(**overrides):
    defaults = {
        "model": ONE_WEIGHT_NETWORK.init(KEY),
        "examples": TARGET_TWO,
        "optimizer": lj.steepest(0.1),
        "key": KEY,
    }
    return lj.train(**defaults | {"updates": 3} | overrides)


def build_sweep_arguments(setting_path):
    return {"model": lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={setting_path: [0.1, 0.2]})}


def build_lesion_arguments(group):
    groups = [lj.Group("a", 1), lj.Group("b", 1), lj.Group("output", 1, "OUTPUT LINEAR")]
    return {"model": lj.lesion_units(lj.Network(groups).init(KEY), group, units=[0]), "updates": 0}


def build_noisy_arguments(**settings):
    return {"model": build_noisy_network(**settings).init(KEY), "examples": TRAIN_SET, "updates": 0}


def build_schedule_arguments(schedule):
    return {"optimizer": lj.steepest(schedule)}


def build_adam_arguments(*hyperparameters):
    return {"optimizer": optax.adam(*hyperparameters), "updates": 0}


@pytest.mark.parametrize(
    ("difference", "build_arguments"),
    [
        ("network", lambda: ({}, build_noisy_arguments())),
        ("network", lambda: (build_noisy_arguments(), build_noisy_arguments(gain=2))),
        ("example set", lambda: ({}, {"examples": TARGET_THREE})),
        ("example set", lambda: ({}, {"examples": TARGET_TWO.with_timing(max=2)})),
        ("optimizer", lambda: ({}, {"optimizer": lj.steepest(0.2)})),
        ("optimizer", lambda: ({}, {"optimizer": lj.momentum(0.1, 0)})),
        ("optimizer", lambda: (build_adam_arguments(0.1), build_adam_arguments(0.1, 0.8))),
        ("batch size", lambda: ({}, {"batch_size": 2})),
        ("order", lambda: ({}, {"order": "RANDOMIZED"})),
        ("key", lambda: ({}, {"key": jax.random.key(1)})),
        ("criterion", lambda: ({}, {"criterion": 0.1})),
        ("polarity setting", lambda: ({}, {"polarity": "tick"})),
        ("test set", lambda: ({"test": TARGET_TWO}, {"test": TARGET_THREE})),
        (
            "schedule",
            lambda: (
                build_schedule_arguments(lambda count: 0.1),
                build_schedule_arguments(lambda count: 0.1 / max(count, 1)),
            ),
        ),
        ("schedule", lambda: ({}, {"schedules": {"error_scale": lambda count: 2}})),
        ("starting model", lambda: ({}, {"model": train_with_defaults().model})),
        (
            "starting model",
            lambda: (build_sweep_arguments("learning_rate"), build_sweep_arguments("weight_decay")),
        ),
        ("starting model", lambda: (build_lesion_arguments("a"), build_lesion_arguments("b"))),
    ],
)
def test_checkpoint_of_different_call_is_rejected_and_unchanged(path, difference, build_arguments):
    first_arguments, second_arguments = build_arguments()
    train_with_defaults(checkpoint=path, **first_arguments)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=f"a different {difference}\\."):
        train_with_defaults(checkpoint=path, **second_arguments)
    assert path.read_bytes() == original_bytes


def test_equal_reconstructed_arguments_match_checkpoint(path):
    def build_arguments():
        examples = lj.Examples.from_arrays(targets={"output": jnp.array([[2.0]])})
        return build_adam_arguments(optax.linear_schedule(0.1, 0, 9)) | {"examples": examples}

    train_with_defaults(checkpoint=path, **build_arguments())
    assert train_with_defaults(checkpoint=path, **build_arguments() | {"updates": 2}).updates == 2


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: lj.save(path, train_with_defaults()), "not a checkpoint"),
        (lambda path: path.write_text("notes"), "not a complete lensjax file"),
    ],
)
def test_non_checkpoint_file_is_rejected_and_unchanged(path, write_file, message):
    write_file(path)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        train_with_defaults(checkpoint=path)
    assert path.read_bytes() == original_bytes


def test_unwritable_path_fails_before_training(path):
    path.write_text("")
    with pytest.raises(FileExistsError):
        train_with_defaults(checkpoint=path / "inside", callback=pytest.fail)


def assert_checkpoint_rejected(path, message, **arguments):
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        train_with_defaults(checkpoint=path, **arguments)
    assert path.read_bytes() == original_bytes


def build_custom_model(*types):
    return lj.Network([lj.Group("output", 1, "OUTPUT", *types)]).init(KEY)


def build_scaled_model(slope):
    return build_custom_model(lj.output_type(lambda state, x: slope * x), "SUM_SQUARED")


def build_clipped_model(limit):
    return build_custom_model(lj.output_type(lambda state, x: jnp.minimum(x, limit)), "SUM_SQUARED")


def build_leaky_model(leak):
    """Only the derivative depends on `leak`."""

    def leak_derivative(state, x):
        return x + leak * (x - jax.lax.stop_gradient(x))

    return build_custom_model(lj.output_type(leak_derivative), "SUM_SQUARED")


def build_error_model(power):
    return build_custom_model("LINEAR", lj.error_type(lambda y, target: abs(y - target) ** power))


@pytest.mark.parametrize(
    ("build_model", "saved_value", "changed_value"),
    [
        (build_scaled_model, 1.0, 1.001),
        (build_clipped_model, 20, 21),
        (build_leaky_model, 0.0, 0.1),
        (build_error_model, 2, 3),
    ],
)
def test_changed_formula_of_custom_type_is_rejected(path, build_model, saved_value, changed_value):
    train_with_defaults(checkpoint=path, model=build_model(saved_value), updates=0)
    train_with_defaults(checkpoint=path, model=build_model(saved_value), updates=0)
    assert_checkpoint_rejected(path, "different formula", model=build_model(changed_value))


def test_renamed_custom_type_with_same_formula_is_accepted(path):
    @lj.output_type
    def double_input(state, x):
        return x + x

    train_with_defaults(checkpoint=path, model=build_scaled_model(2.0))
    model = build_custom_model(double_input, "SUM_SQUARED")
    run = train_with_defaults(checkpoint=path, model=model, callback=pytest.fail)
    assert run.model.architecture == model.architecture


def build_warmup_optimizer(warmup_updates):
    return lj.momentum(0.1, momentum=lambda count: 0.0 if count < warmup_updates else 0.9)


def build_chained_optimizer(decay):
    return optax.chain(optax.clip(1.0), lj.momentum(lambda count: 0.1 / (1 + decay * count)))


def build_table_optimizer(changed_update):
    learning_rates = jnp.asarray(np.where(np.arange(1500) == changed_update, 0.2, 0.1), "float32")
    return optax.sgd(lambda count: learning_rates[count])


def build_clipped_optimizer(max_norm):
    return optax.chain(optax.clip_by_global_norm(max_norm), optax.adam(0.1))


@pytest.mark.parametrize(
    ("build_optimizer", "saved_value", "changed_value", "updates"),
    [
        (build_warmup_optimizer, 2, 8, 3000),
        (build_chained_optimizer, 0, 1, 20),
        (build_table_optimizer, 1200, 1201, 1500),
        (build_clipped_optimizer, 100.0, 200.0, 5),
    ],
)
def test_changed_optimizer_is_rejected(path, build_optimizer, saved_value, changed_value, updates):
    optimizer = build_optimizer(saved_value)
    for update_count in (1, updates, updates):
        train_with_defaults(checkpoint=path, optimizer=optimizer, updates=update_count)
    arguments = {"optimizer": build_optimizer(changed_value), "updates": updates}
    assert_checkpoint_rejected(path, "different (schedule|optimizer)", **arguments)


def test_changed_rate_of_one_link_is_rejected(path):
    def build_optimizer(rate):
        rates = np.where(np.arange(24).reshape(4, 6) == 23, rate, 0.1).astype("float32")
        return optax.stateless_with_tree_map(lambda g, _: -g * (rates if g.size == 24 else 0.1))

    train_with_defaults(checkpoint=path, optimizer=build_optimizer(0.1), **build_noisy_arguments())
    arguments = build_noisy_arguments() | {"optimizer": build_optimizer(0.101)}
    assert_checkpoint_rejected(path, "different optimizer", **arguments)


def test_optimizer_of_second_phase_is_compared_at_its_own_counts(path):
    def build_optimizer(rate):  # The rate is NaN during the first phase.
        return optax.chain(lj.momentum(lambda count: rate * jnp.sqrt(count - 2)))

    arguments = {"model": train_with_defaults(), "updates": 2}
    train_with_defaults(checkpoint=path, optimizer=build_optimizer(0.1), **arguments)
    assert_checkpoint_rejected(path, "optimizer", optimizer=build_optimizer(0.2), **arguments)


def test_optimizer_that_made_same_updates_is_accepted(path):
    """The program and the state's structure differ, and so does the rate from update 5 on."""
    schedule = optax.piecewise_constant_schedule(0.125, {5: 0.5})
    optimizer = optax.chain(optax.identity(), optax.sgd(schedule, 0.5))
    train_with_defaults(checkpoint=path, optimizer=optax.sgd(0.125, 0.5), updates=5)
    run = train_with_defaults(checkpoint=path, optimizer=optimizer, updates=10)
    assert_trees_equal(run, train_with_defaults(optimizer=optimizer, updates=10), atol=1e-6)


def test_sigterm_writes_checkpoint_and_terminates_process(path):
    assert run_jobs(["train_until_terminated", path]) == [-signal.SIGTERM]
    assert lj.load(path).updates == 30
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("exception_type", [SystemExit, RuntimeError])
def test_exception_in_callback_writes_checkpoint_and_propagates(path, exception_type):
    def raise_exception(run):
        raise exception_type(1)

    options = {"checkpoint": path, "every": 30, "updates": 100}
    with pytest.raises(exception_type) as raised:
        train_one_weight(callback=raise_exception, **options)
    assert lj.load(path).updates == raised.value.run.updates == 30
    assert train_one_weight(callback=lambda run: True, **options).updates == 30


def test_failed_final_write_attaches_run_to_exception(tmp_path):
    output_directory = tmp_path / "output"

    def replace_directory_with_file(run):
        output_directory.rename(tmp_path / "moved")
        output_directory.touch()

    options = {"callback": replace_directory_with_file, "every": 20, "checkpoint_seconds": np.inf}
    with pytest.raises(OSError) as raised:
        train_one_weight(updates=20, checkpoint=output_directory / "run.npz", **options)
    assert raised.value.run.updates == 20


@pytest.fixture
def train_until_sigint():
    """A test run in the background may have inherited an ignored SIGINT."""

    def train(**options):
        with pytest.warns(UserWarning, match="Interrupted"):
            run = train_one_weight(**{"updates": 100, "every": 10} | options)
        assert run.reason == "interrupted"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return run

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield train
    signal.signal(signal.SIGINT, previous_handler)


def send_sigint(run=None):
    signal.raise_signal(signal.SIGINT)


def test_sigint_in_finalizer_interrupts_training(path, train_until_sigint):
    class SignalOnDeletion:
        def __del__(self):
            send_sigint()

    run = train_until_sigint(checkpoint=path, callback=lambda run: SignalOnDeletion() and None)
    assert lj.load(path).updates == run.updates == 10


def test_sigint_in_callback_does_not_discard_its_stop_decision(path, train_until_sigint):
    train_until_sigint(checkpoint=path, callback=lambda run: send_sigint() or True)
    run = train_one_weight(updates=100, checkpoint=path, callback=lambda run: run.updates == 10)
    assert (run.updates, run.reason) == (10, "callback")


def test_sigint_after_last_update_is_reported(train_until_sigint):
    assert train_until_sigint(callback=send_sigint, updates=10).updates == 10
    with pytest.raises(KeyboardInterrupt) as raised:
        train_one_weight(updates=9, criterion=5, callback=send_sigint, every=1)
    assert raised.value.run.reason == "criterion"


def test_second_sigint_ends_callback(train_until_sigint):
    train_until_sigint(callback=lambda run: send_sigint() or send_sigint() or pytest.fail())


def test_interrupted_run_is_rejected_under_new_checkpoint_path(path, train_until_sigint):
    run = train_until_sigint(callback=send_sigint).set(error_scale=0.5)
    with pytest.raises(ValueError, match=r'run.replace\(reason="updates"\)'):
        train_one_weight(run, updates=5, checkpoint=path)
    assert not path.exists()
    assert train_one_weight(run.replace(reason="updates"), updates=5, checkpoint=path).updates == 15


@pytest.mark.parametrize("checkpoint_seconds", [0, np.inf])
def test_active_checkpoint_cannot_be_used_by_second_call(path, checkpoint_seconds):
    """The lock belongs to an open file, so it excludes a nested call as it does a process."""

    def train_again(run):
        with pytest.raises(ValueError, match="in use by another process"):
            train_one_weight(updates=15, checkpoint=path)

    options = {"callback": train_again, "every": 5, "checkpoint_seconds": checkpoint_seconds}
    train_one_weight(updates=14, checkpoint=path, **options)
    assert lj.load(path).updates == 14
    assert list(path.parent.iterdir()) == [path]
    assert train_one_weight(updates=15, checkpoint=path).updates == 15


def test_checkpoint_that_another_writer_replaced_is_not_overwritten(path):
    with pytest.raises(ValueError, match="in use") as raised:
        train_one_weight(updates=2, checkpoint=path, callback=lambda run: lj.save(path, run.model))
    assert raised.value.run.updates == 2
    assert isinstance(lj.load(path), lj.Model)


@pytest.mark.parametrize("options", [{}, {"criterion": 0.5}, {"callback": lambda run: True}])
def test_finished_call_needs_no_write_access(path, options):
    run = train_one_weight(updates=5, checkpoint=path, **options)
    os.utime(path, (1, 1))
    path.chmod(0o444)
    assert_trees_equal(train_one_weight(updates=5, checkpoint=path, **options), run)
    assert path.stat().st_mtime == 1


def test_read_only_file_is_not_replaced(path):
    run = train_one_weight(updates=5, checkpoint=path)
    path.chmod(0o444)
    with pytest.raises(PermissionError):
        train_one_weight(updates=9, checkpoint=path, callback=pytest.fail)
    with pytest.raises(PermissionError):
        lj.save(path, run.model)
    assert lj.load(path).updates == 5


def test_checkpoint_distinguishes_small_values_of_a_schedule_with_large_ones(tmp_path):
    def train_with_bound(bound):
        schedules = {"output.max_weight": lambda count: bound if count else 1e6}
        train_one_weight(updates=2, schedules=schedules, checkpoint=tmp_path / "run.npz")

    train_with_bound(0.1)
    with pytest.raises(ValueError, match="different schedule"):
        train_with_bound(0.5)
