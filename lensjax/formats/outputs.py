"""Read and write LENS's output files, which contain outputs and targets on every tick."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array

from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Examples
from lensjax.formats.files import DEFAULT_ENCODING, FileError, find_file, open_for_writing
from lensjax.formats.output_records import (
    OutputRecord,
    encode_binary_record,
    encode_text_record,
    read_output_records,
)
from lensjax.network.model import Model, NetworkBase
from lensjax.training.evaluation import ExampleTicks, iterate_tick_records
from lensjax.training.run import Run, get_model
from lensjax.utils.types import FilePath, Names, Signal
from lensjax.utils.validation import list_names, select_names


@dataclass(frozen=True, eq=False)
class ExampleOutputs:
    """One example in an output file, as `read_outputs` returns it.

    Attributes:
        update: The model's update count.
        example: The example's index in its set.
        events: The event index of each tick, `[tick]`. A continuous network's tick 0 has -1.
        outputs: Each group's outputs, `[tick, unit]`, by name or index. NaN is the file's `-`.
        targets: The same for the groups that have targets.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "test.out")
        ...     _ = path.write_text("40 7  1 1  0 0  1 0  0.5")
        ...     (example,) = lj.read_outputs(path)
        >>> example.update, example.example, example.outputs[0].tolist()
        (40, 7, [[0.5]])
    """

    update: int
    example: int
    events: np.ndarray
    outputs: dict[str | int, np.ndarray]
    targets: dict[str | int, np.ndarray]


def write_outputs(
    path: FilePath,
    model: Model | Run,
    examples: Examples,
    *,
    groups: Names | None = None,
    binary: bool = False,
    key: Array | None = None,
) -> None:
    """Run the test pass of `lj.evaluate`, and write every tick in LENS's output format.

    Only one microbatch is in memory at a time. Targets in a grace period, and both values of a
    lesioned unit, are written as absent.

    Args:
        path: The file to write, which is compressed if its suffix is .gz or .bz2.
        model: One model, not an ensemble, or a run of one.
        examples: The set to run, in order.
        groups: The groups to write, always in the network's order. The default is those with
            WRITE_OUTPUTS.
        binary: Whether to write the binary format. The text format has six significant digits.
        key: A PRNG key, required if a group has noise.

    Examples:
        >>> import pathlib, tempfile
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT")], rand_range=0)
        >>> examples = lj.Examples.from_arrays(targets={"output": [[1]]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "test.out")
        ...     lj.write_outputs(path, network.init(jax.random.key(0)), examples)
        ...     path.read_text().splitlines()
        ['0 0', '1 1', '0 0', '1 1', '0.5 1']
    """
    model = get_model(model)
    if model.members is not None:
        raise ValueError(
            f"An output file stores the outputs of one model, but `model` is an ensemble of "
            f"{model.members}. Select one with `.member(index)`."
        )
    if isinstance(examples, Batch):
        raise TypeError("`examples` must be Examples, got a Batch. Index the set instead.")
    group_names = _select_groups(model, groups)
    output_groups = model.architecture.get_group_sizes("OUTPUT")
    record_request: dict[str, Names] = {
        Signal.OUTPUTS: group_names,
        Signal.TARGETS: [name for name in group_names if name in output_groups],
    }
    example_ticks = iterate_tick_records(model, examples, record_request, key)
    encode_record = encode_binary_record if binary else encode_text_record
    with open_for_writing(path) as stream:
        stream.writelines(map(encode_record, _build_records(model, group_names, example_ticks)))


def read_outputs(
    path: FilePath,
    groups: NetworkBase | Run | Names | None = None,
    *,
    encoding: str = DEFAULT_ENCODING,
) -> list[ExampleOutputs]:
    """Read a LENS output file.

    Args:
        path: A text or binary file, which is decompressed if its suffix is .gz or .bz2. Those
            suffixes are tried if it does not exist.
        groups: The names of the groups, which the file does not store: a list, or a network,
            model or run for its groups that have WRITE_OUTPUTS. By default the keys are indices
            from 0.
        encoding: The encoding of a text file.

    Returns:
        One `ExampleOutputs` for each example in the file.

    Raises:
        FileError: If the file is invalid, or its groups do not match `groups`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "test.out")
        ...     _ = path.write_text("0 0  1 1  0 0  2 1  0.5 1  0.25 -")
        ...     (example,) = lj.read_outputs(path, ["output"])
        >>> example.outputs["output"].tolist(), example.targets["output"].tolist()
        ([[0.5, 0.25]], [[1.0, nan]])
    """
    path, expected_sizes = find_file(path), None
    if isinstance(groups, Run):
        groups = groups.model
    if isinstance(groups, NetworkBase):
        sizes_by_name = groups.architecture.get_group_sizes("WRITE_OUTPUTS")
        groups, expected_sizes = list(sizes_by_name), list(sizes_by_name.values())
    group_names = None if groups is None else list_names(groups)
    example_outputs = []
    for record in read_output_records(path, encoding):
        sizes = [values.shape[1] for values in record.groups]
        keys: Sequence[str | int] = range(len(sizes)) if group_names is None else group_names
        if not len(keys) == len(set(keys)) == len(sizes) or expected_sizes not in (None, sizes):
            expected = f"{group_names} with {expected_sizes} units" if expected_sizes else keys
            raise FileError(
                f"{os.fspath(path)}, example {record.example}: The groups have {sizes} units, "
                f"which does not match `groups`, {expected}. Name each group that was written, "
                "in the network's order."
            )
        values_by_key = list(zip(keys, record.groups, strict=True))
        example_outputs.append(
            ExampleOutputs(
                update=record.update,
                example=record.example,
                events=record.events,
                outputs={key: values[..., 0] for key, values in values_by_key},
                targets={
                    key: values[..., 1] for key, values in values_by_key if values.shape[-1] > 1
                },
            )
        )
    return example_outputs


def _select_groups(model: Model, groups: Names | None) -> list[str]:
    """Return the names of the groups to write, in the network's order."""
    candidates = model.architecture.get_group_sizes("WRITE_OUTPUTS" if groups is None else None)
    selected = select_names("group", "*" if groups is None else groups, candidates)
    if not selected:
        raise ValueError(
            f"`groups={groups!r}` selects no group to write. Name at least one, or add "
            "WRITE_OUTPUTS to a group."
        )
    return [name for name in candidates if name in selected]


def _build_records(
    model: Model, group_names: Sequence[str], example_ticks: Iterable[ExampleTicks]
) -> Iterator[OutputRecord]:
    """Yield each example's record, with NaN for grace-period targets and lesioned units."""
    total_updates = int(model.total_updates)
    lesion_masks = {name: ~np.asarray(is_alive, bool) for name, is_alive in model.alive.items()}
    for example_index, ticks in enumerate(example_ticks):
        outputs, targets = ticks.signals[Signal.OUTPUTS], ticks.signals.get(Signal.TARGETS, {})
        groups = []
        for name in group_names:
            signals = [outputs[name], targets[name]] if name in targets else [outputs[name]]
            values = np.stack(signals, axis=-1)
            values[ticks.in_grace_period, :, 1:] = np.nan
            if name in lesion_masks:
                values[:, lesion_masks[name]] = np.nan
            groups.append(values)
        yield OutputRecord(total_updates, example_index, ticks.events, groups)
