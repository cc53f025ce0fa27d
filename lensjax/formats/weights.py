"""Read and write LENS's weight files (.wt)."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax import Array

from lensjax.formats.files import DEFAULT_ENCODING, FileError, find_file, open_for_writing
from lensjax.formats.weight_table import MAX_VALUES_PER_LINK, read_weight_table, write_weight_table
from lensjax.network.model import Model
from lensjax.optimizers import LensOptimizerState, steepest
from lensjax.training.run import Run, get_model
from lensjax.utils.types import AnyArray, FilePath, Names, PyTree
from lensjax.utils.validation import list_names, validate_count

type Matrices = Mapping[str, AnyArray]
"""One `[sender, receiver]` matrix for each projection key."""

# The fields of LensOptimizerState that follow a link's weight in a file.
_OPTIMIZER_COLUMNS = ("last_step", "link_rates")


def read_weights[T: (Model, Run)](
    path: FilePath,
    model_or_run: T,
    *,
    where: Names | None = None,
    frozen: bool | None = None,
    assume_same_wiring: bool = False,
    encoding: str = DEFAULT_ENCODING,
) -> T:
    """Load the weights and the update count from a LENS weight file.

    The file lists either all the model's links or those that are not frozen. It does not identify
    them, so it is valid only for the connectivity from which it was written.

    Args:
        path: A text or binary file, which is decompressed if its suffix is .gz or .bz2. Those
            suffixes are tried if it does not exist.
        model_or_run: One model, not an ensemble, or a run of one. A run, such as `lj.Run(model)`,
            also receives each link's last weight change and delta-bar-delta rate if the file
            contains them.
        where: The links that the file lists, as in `write_weights`. The others are unchanged.
        frozen: Whether the file includes the frozen links, as in `write_weights`. By default this
            is inferred from the link count, which must then not equal the number of frozen links.
        assume_same_wiring: Confirms that the model's RANDOM, FIXED_IN, FIXED_OUT and FAIR
            projections have the links from which the file was written. It is required if the file
            lists such a projection, because the link count cannot verify its wiring.
        encoding: The encoding of a text file.

    Returns:
        A copy of `model_or_run` with the file's values.

    Raises:
        FileError: If the file is invalid, or its link count does not match the model's or is
            ambiguous.
        ValueError: If `assume_same_wiring` is required.

    Examples:
        >>> import pathlib, tempfile
        >>> model = lj.Network([lj.Group("output", 2, "OUTPUT")]).init(jax.random.key(0))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "model.wt")
        ...     _ = path.write_text("2  0.5 -1")
        ...     model = lj.read_weights(path, model)
        >>> model.weights["bias->output"].tolist()
        [[0.5, -1.0]]
    """
    model, path = _get_single_model(model_or_run), find_file(path)
    table, total_updates = read_weight_table(path, encoding)
    link_masks = _infer_link_masks(path, model, len(table), where, frozen)
    if not assume_same_wiring:
        _validate_fixed_wiring(path, model, link_masks)
    model = model.replace(
        weights=_scatter_column(model, link_masks, model.weights, table[:, 0]),
        total_updates=model.total_updates if total_updates is None else np.int32(total_updates),
    )
    if isinstance(model_or_run, Model):
        return model
    if table.shape[1] == 1:
        return model_or_run.replace(model=model)
    opt_state = _get_lens_optimizer_state(
        model_or_run, remedy="Read the file into `lj.Run(run.model)` or `run.model`."
    )
    loaded_fields: dict[str, PyTree] = {
        field: _scatter_column(model, link_masks, getattr(opt_state, field), column)
        for field, column in zip(_OPTIMIZER_COLUMNS, table.T[1:], strict=False)
    }
    return model_or_run.replace(model=model, opt_state=opt_state._replace(**loaded_fields))


def write_weights(
    path: FilePath,
    model_or_run: Model | Run,
    *,
    where: Names | None = None,
    values: int = 1,
    binary: bool = True,
    frozen: bool = True,
) -> None:
    """Write a weight file that LENS and `read_weights` can read.

    The format cannot store link masks, gains or settings. `lj.save` stores them.

    Args:
        path: The file to write, which is compressed if its suffix is .gz or .bz2.
        model_or_run: One model, not an ensemble, or a run of one.
        where: Projections, `select_links`, or groups for all that they receive. The default is
            all links.
        values: The number of values per link. 1 is the weight, 2 adds its last change, and 3 adds
            its delta-bar-delta rate. 2 and 3 require a run of one of LENS's optimizers.
        binary: Whether to write the binary format. The text format has nine significant digits.
        frozen: Whether to include frozen links.

    Examples:
        >>> import pathlib, tempfile
        >>> network = lj.Network([lj.Group("output", 2, "OUTPUT")], rand_range=0)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "model.wt")
        ...     lj.write_weights(path, network.init(jax.random.key(0)), binary=False)
        ...     path.read_text().split()[1:4]  # Links, values per link, updates.
        ['2', '1', '0']
    """
    model = _get_single_model(model_or_run)
    if validate_count("`values`", values) > MAX_VALUES_PER_LINK:
        raise ValueError(f"`values` must be 1, 2 or 3, got {values}.")
    columns = [model.weights]
    if values > 1:
        opt_state = _get_lens_optimizer_state(
            model_or_run, remedy=f"Pass such a run, or `values=1` instead of {values}."
        )
        columns += [getattr(opt_state, field) for field in _OPTIMIZER_COLUMNS[: values - 1]]
    link_masks = _build_link_masks(model, where, include_frozen=frozen)
    table = np.stack([_gather_column(model, link_masks, column) for column in columns], axis=1)
    with open_for_writing(path) as stream:
        write_weight_table(stream, table, int(model.total_updates), binary)


def _get_single_model(model_or_run: Model | Run) -> Model:
    model = get_model(model_or_run)
    if model.members is not None:
        raise ValueError(
            f"A weight file stores one model, but `model_or_run` is an ensemble of "
            f"{model.members}. Select one with `.member(index)`, or save all with `lj.save`."
        )
    return model


def _get_lens_optimizer_state(model_or_run: Model | Run, remedy: str) -> LensOptimizerState:
    if isinstance(model_or_run, Run):
        if model_or_run.opt_state is None:
            # `train` replaces the hyperparameters with those of its optimizer.
            return steepest().init(model_or_run.model.weights)
        if isinstance(model_or_run.opt_state, LensOptimizerState):
            return model_or_run.opt_state
    raise ValueError(
        "`model_or_run` must be a run of one of LENS's optimizers to store each link's last "
        f"weight change. {remedy}"
    )


def _build_link_masks(model: Model, where: Names | None, include_frozen: bool) -> Matrices:
    """Return the masks of the links that a file lists."""
    selected = model.links if where is None else model.architecture.select_link_masks(where)
    return {
        key: np.asarray(exists)
        & np.asarray(selected.get(key, False))
        & (include_frozen | (np.asarray(model.get("frozen", key)) == 0))
        for key, exists in model.links.items()
    }


def _infer_link_masks(
    path: str, model: Model, link_count: int, where: Names | None, frozen: bool | None
) -> Matrices:
    """Return the masks of all links or of the unfrozen links, whichever has `link_count` links."""
    where = None if where is None else list_names(where)
    all_masks = _build_link_masks(model, where, include_frozen=True)
    unfrozen_masks = _build_link_masks(model, where, include_frozen=False)
    total_count, unfrozen_count = _count_links(all_masks), _count_links(unfrozen_masks)
    if link_count == total_count and (frozen is None or frozen):
        return all_masks
    may_be_only_frozen = frozen is None and link_count == total_count - unfrozen_count
    if link_count == unfrozen_count and not frozen and not may_be_only_frozen:
        return unfrozen_masks
    model_counts = f"{total_count:,}"
    if unfrozen_count != total_count:
        model_counts += f", of which {unfrozen_count:,} are not frozen"
    projection_counts = ", ".join(
        f"{projection.key} {int(all_masks[projection.key].sum()):,}"
        for projection in model.architecture.projections
    )
    if may_be_only_frozen:
        remedy = (
            f"It has {link_count:,} frozen links, so this may be an -onlyFrozen file. Freeze "
            "exactly the links that the file omits, and pass `frozen=False`."
        )
    else:
        option = "" if frozen is None else f"`frozen={frozen}`, "
        remedy = (
            f"Check {option}the sizes, biases and projections. The file of a sparse or lesioned "
            "network requires that network's masks."
        )
    subject = "the model has" if where is None else "`where` selects"
    raise FileError(
        f"{path} has {link_count:,} links, but {subject} {model_counts} "
        f"({projection_counts}). {remedy}"
    )


def _validate_fixed_wiring(path: str, model: Model, link_masks: Matrices) -> None:
    """Reject a listed projection whose links would differ under another key."""
    for projection in model.architecture.projections:
        mask = link_masks[projection.key]
        if projection.pattern.is_random and mask.any() and not model.links[projection.key].all():
            raise ValueError(
                f"Projection {projection.key!r} is {projection.pattern}, so its links depend on "
                f"the key of `init`, and {path} does not identify them. If the model has the "
                "wiring from which the file was written, pass `assume_same_wiring=True`. "
                "Otherwise declare that wiring with `lj.connect(..., mask=)`."
            )


def _count_links(link_masks: Matrices) -> int:
    return sum(int(mask.sum()) for mask in link_masks.values())


def _iterate_incoming_keys(model: Model) -> Iterator[list[str]]:
    """Yield the keys of each receiving group's projections, in declaration order."""
    projections = model.architecture.projections
    for group in model.architecture.groups:
        keys = [projection.key for projection in projections if projection.target == group.name]
        if keys:
            yield keys


def _concatenate_incoming(matrices: Matrices, keys: list[str]) -> np.ndarray:
    """Copy one group's incoming matrices into `[receiver, sender]`, which is the file's order."""
    return np.concatenate([np.asarray(matrices[key]) for key in keys]).T


def _gather_column(model: Model, link_masks: Matrices, matrices: Matrices) -> np.ndarray:
    """Return the values of `matrices` on the links in `link_masks`, as float32 `[link]`."""
    parts = [
        _concatenate_incoming(matrices, keys)[_concatenate_incoming(link_masks, keys)]
        for keys in _iterate_incoming_keys(model)
    ]
    return np.concatenate([np.empty(0, np.float32), *parts], dtype=np.float32)


def _scatter_column(
    model: Model, link_masks: Matrices, matrices: Matrices, column: np.ndarray
) -> dict[str, Array]:
    """Return a copy of `matrices` with the values of `column` on the links in `link_masks`."""
    updated_matrices: dict[str, np.ndarray] = {}
    for keys in _iterate_incoming_keys(model):
        incoming = _concatenate_incoming(matrices, keys)
        mask = _concatenate_incoming(link_masks, keys)
        incoming[mask], column = np.split(column, [np.count_nonzero(mask)])
        sender_ends = np.cumsum([len(link_masks[key]) for key in keys])
        updated_matrices.update(zip(keys, np.split(incoming.T, sender_ends[:-1]), strict=True))
    return jax.device_put(updated_matrices)
