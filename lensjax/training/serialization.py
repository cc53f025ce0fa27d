"""Models, ensembles and runs as one .npz file. docs/saving.md specifies the format."""

import contextlib
from collections.abc import Iterable, Iterator

import jax

from lensjax.engine.block_state import BlockState
from lensjax.engine.recording import SCORE_NAMES
from lensjax.network.architecture import Architecture
from lensjax.network.model import Model, build_params
from lensjax.network.settings import Settings, build_default_settings
from lensjax.optimizers import LensOptimizerState
from lensjax.polarity import Polarity, PolarityAccumulator
from lensjax.training.architecture_json import Json, decode_architecture, encode_architecture
from lensjax.training.archive import Archive, read_archive, write_archive
from lensjax.training.function_probe import find_changed_function, probe_custom_functions
from lensjax.training.optimizer_state import SavedOptaxState, flatten_optimizer_state
from lensjax.training.run import Run, get_model
from lensjax.training.saved_keys import get_attribute_values, get_saved_values
from lensjax.utils.atomic_file import open_atomic
from lensjax.utils.types import FilePath, PyTree
from lensjax.utils.validation import warn_user

type ArrayTree = dict[str, PyTree]


def save(path: FilePath, model_or_run: Model | Run, /) -> None:
    """Write a model, an ensemble or a run to a NumPy .npz file, without pickle.

    A run's file holds everything that `train` needs to continue bit for bit, except the examples
    and the optimizer.

    Args:
        path: The file to write. An existing file is replaced atomically, unless it is read-only.
        model_or_run: What to save.

    Examples:
        >>> import tempfile
        >>> model = lj.Network([lj.Group("hidden", 2)]).init(jax.random.key(0))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     lj.save(f"{directory}/model.npz", model)
    """
    archive = serialize(model_or_run)
    with open_atomic(path) as stream:
        write_archive(stream, archive)


def load(path: FilePath, functions: Iterable[object] = ()) -> Model | Run:
    """Read a file that `save` or a checkpoint wrote.

    Args:
        path: The file to read. A truncated, damaged, foreign or newer one raises `ValueError`.
        functions: The network's custom output and error types, which a file stores by name.
            Their settings keep the saved defaults. A changed formula causes a warning.

    Returns:
        The model, ensemble or run.

    Examples:
        >>> import tempfile
        >>> model = lj.Network([lj.Group("hidden", 2)]).init(jax.random.key(0))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     lj.save(f"{directory}/model.npz", model)
        ...     lj.load(f"{directory}/model.npz").group_sizes
        {'bias': 1, 'hidden': 2}
    """
    archive = read_archive(path)
    with _report_missing_keys(path):
        architecture = decode_architecture(archive.header["network"], functions)
    model_or_run = deserialize(path, archive, architecture)
    if name := find_changed_function(get_model(model_or_run), archive.arrays.get("functions", {})):
        warn_user(
            f"{name!r} in `functions` computes other values or derivatives than when {path} was "
            "saved. To reproduce the saved model's results, give its original formula."
        )
    return model_or_run


def serialize(model_or_run: Model | Run) -> Archive:
    model = get_model(model_or_run)
    header: Json = {"call": None, "network": encode_architecture(model.architecture)}
    arrays = {"model": _encode_model(model), "functions": probe_custom_functions(model)}
    if isinstance(model_or_run, Run):
        header["run"], arrays["run"] = _encode_run(model_or_run)
    return Archive(header, arrays)


def deserialize(path: FilePath, archive: Archive, architecture: Architecture) -> Model | Run:
    header, arrays = archive
    with _report_missing_keys(path):
        model = _decode_model(arrays["model"], architecture)
        if "run" not in header:
            return model
        run = _decode_run(header["run"], arrays["run"], model)
        if header["version"] == 1:
            _validate_version1_run(run)
        return run


@contextlib.contextmanager
def _report_missing_keys(path: FilePath) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is incomplete: it lacks {error}.") from None


def _encode_model(model: Model) -> ArrayTree:
    setting_arrays: ArrayTree = {}
    for (name, scope_index), values in model.settings.arrays.items():
        setting_arrays.setdefault(name, {})[scope_index] = values
    return {
        "weights": model.params["weights"],
        "gains": model.params["gains"],
        "trained_settings": model.params.get("settings", {}),
        "links": model.links,
        "alive": model.alive,
        "total_updates": model.total_updates,
        "seed": model.seed,
        "swept": model.swept,
        "settings": model.settings.table,
        "setting_arrays": setting_arrays,
        "changed_settings": model.settings.get_change_flags(),
    }


def _decode_model(arrays: ArrayTree, architecture: Architecture) -> Model:
    setting_arrays = {
        (name, int(scope_index)): values
        for name, values_by_scope in arrays.get("setting_arrays", {}).items()
        for scope_index, values in values_by_scope.items()
    }
    table = {name: arrays["settings"][name] for name in build_default_settings(architecture).table}
    settings = Settings(table, setting_arrays)
    settings = settings.replace_change_flags(
        settings.get_change_flags() | arrays.get("changed_settings", {})
    )
    gain_groups = architecture.get_group_sizes("ADAPTIVE_GAIN")
    model = Model(
        params=build_params(
            {key: arrays["weights"][key] for key in architecture.projections_by_key},
            {name: arrays["gains"][name] for name in gain_groups},
            {key: arrays["trained_settings"][key] for key in architecture.trainable_settings},
        ),
        links={key: arrays["links"][key] for key in architecture.projections_by_key},
        alive=arrays.get("alive", {}),
        settings=settings,
        total_updates=arrays["total_updates"],
        seed=arrays["seed"],
        swept=arrays.get("swept", {}),
        architecture=architecture,
    )
    return jax.device_put(model)


def _encode_run(run: Run) -> tuple[Json, ArrayTree]:
    header: Json = {
        "conditions": run.config_digest,
        "batch_size": run.batch_size,
        "order": run.order,
        "stages": None if run.opt_state is None else run.stage_names,
    }
    arrays: ArrayTree = {
        "history": run.history,
        "tests": run.tests,
        "reason": run.reason,
        "positions": run.positions,
        "carried": {name: get_saved_values(state) for name, state in run.carry.items()},
        "tick_history": run.tick_history,
        "optimizer_fingerprint": run.optimizer_fingerprint,
        "criterion_counts": run.criterion_counts,
        "is_stopped_by_callback": run.is_stopped_by_callback,
    }
    if isinstance(run.opt_state, LensOptimizerState):
        arrays["rule"] = get_saved_values(run.opt_state)
    else:
        arrays["optimizer"] = flatten_optimizer_state(run.opt_state)
    if run.key is not None:
        header["key_kind"] = str(jax.random.key_impl(run.key))
        arrays["key"] = jax.random.key_data(run.key)
    if run.polarity is not None:
        header["polarity"] = get_saved_values(run.polarity)
        arrays["polarity"] = tuple(map(get_saved_values, run.polarity.accumulators))
    return header, arrays


def _decode_run(header: Json, arrays: ArrayTree, model: Model) -> Run:
    opt_state: PyTree = None
    if "optimizer" in arrays or header.get("stages") is not None:
        opt_state = SavedOptaxState(arrays.get("optimizer", {}))
    if "rule" in arrays:
        saved_values = {"last_step": {}, "link_rates": {}} | arrays["rule"]
        opt_state = LensOptimizerState(**get_attribute_values(LensOptimizerState, saved_values))
    key = None
    if "key_kind" in header:
        key = jax.random.wrap_key_data(arrays["key"], impl=header["key_kind"])
    return Run(
        model=model,
        history=arrays.get("history", {}),
        tests=arrays.get("tests", {}),
        reason=arrays["reason"] if arrays["reason"].ndim else str(arrays["reason"]),
        polarity=_decode_polarity(header, arrays) if "polarity" in header else None,
        opt_state=opt_state,
        key=key,
        carry={name: _decode_block_state(x) for name, x in arrays.get("carried", {}).items()},
        positions=arrays.get("positions", {}),
        config_digest=header["conditions"],
        tick_history=arrays.get("tick_history", {}),
        batch_size=header.get("batch_size"),
        order=header.get("order", Run.order),
        stage_names=header.get("stages") or {},
        optimizer_fingerprint=arrays.get("optimizer_fingerprint"),
        criterion_counts=arrays.get("criterion_counts"),
        is_stopped_by_callback=arrays.get("is_stopped_by_callback"),
    )


def _validate_version1_run(run: Run) -> None:
    """Raise `KeyError` for an entry that the others imply. Version 1 does not list its entries."""
    architecture = run.model.architecture
    required_keys: dict[str, tuple[Iterable[str], Iterable[str]]] = {}
    if run.config_digest or run.positions:  # `train` built the run.
        required_keys["history"] = run.history, SCORE_NAMES
        required_keys["carried"] = run.carry, [g.name for g in architecture.groups if g.has_carry]
        if not run.positions:
            raise KeyError("run/positions")
    if run.tests:
        required_keys["tests"] = run.tests, ("update", *SCORE_NAMES)
    if isinstance(run.opt_state, LensOptimizerState):
        required_keys["rule/last_step"] = run.opt_state.last_step, run.model.weights
        required_keys["rule/link_rates"] = run.opt_state.link_rates, run.model.weights
    if run.polarity is not None:
        required_keys["history/polarity"] = run.history.get("polarity", {}), run.polarity.groups
    for parent, (keys, expected_keys) in required_keys.items():
        if missing_keys := set(expected_keys) - set(keys):
            raise KeyError(f"run/{parent}/{min(missing_keys)}")


def _decode_tuple(arrays: ArrayTree, length: int) -> tuple[PyTree, ...]:
    return tuple(arrays[str(index)] for index in range(length))


def _decode_block_state(arrays: ArrayTree) -> BlockState:
    memories = {key: arrays.get(key, {}) for key in ("output_memory", "input_memory")}
    memories = {key: _decode_tuple(values, len(values)) for key, values in memories.items()}
    return BlockState(**get_attribute_values(BlockState, {"input": None} | arrays | memories))


def _decode_polarity(header: Json, arrays: ArrayTree) -> Polarity:
    accumulators = tuple(
        PolarityAccumulator(**get_attribute_values(PolarityAccumulator, {"alive": None} | values))
        for values in _decode_tuple(arrays["polarity"], len(header["polarity"]["groups"]))
    )
    fields = get_attribute_values(Polarity, header["polarity"])
    return Polarity(accumulators, **{name: tuple(values) for name, values in fields.items()})
