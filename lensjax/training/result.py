"""The result of `evaluate`, and its conversion to labelled arrays."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
lazy import xarray

from lensjax.engine.recording import SCORE_NAMES, Scores
from lensjax.examples.example_set import Labels
from lensjax.network.architecture import BIAS, Architecture
from lensjax.network.members import MemberIndex, select_member
from lensjax.polarity import Polarity, report
from lensjax.training.network_state import NetworkState
from lensjax.utils.tables import Table, Tabular, format_count
from lensjax.utils.types import AnyArray, RecordPoint, Signal
from lensjax.utils.validation import is_traced, require_extra


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Tabular):
    """The scores and recordings of a test pass, as a pytree. An ensemble adds a leading axis.

    Each recorded signal maps a group to `[example, unit]`, `[example, event, unit]` or
    `[example, tick, unit]`, with NaN after an example has ended.

    Attributes:
        error: The error, summed over examples and ticks and divided by `ticks_per_interval`.
        cost: The output cost, summed likewise.
        correct: How many examples met the criterion at the end of every event.
        ticks: The total number of ticks, including each tick 0 of a continuous network.
        example_error: Each example's error.
        example_cost: Each example's cost.
        example_correct: Whether each example was correct.
        example_ticks: Each example's number of ticks.
        group_error: Each example's error, by group.
        outputs: The recorded outputs.
        inputs: The recorded net inputs.
        targets: The recorded targets.
        external_inputs: The recorded external inputs.
        output_derivs: The recorded derivatives of the loss by the outputs.
        input_derivs: The recorded derivatives of the loss by the net inputs.
        events: The event of each recorded point: -1 on tick 0, and -2 after the end.
        polarity: The statistics of each bounded group, or None.
        final_state: The `NetworkState` after the last example, or None if every group is reset.
        seed: The model's `seed`.
        swept: The model's `swept` values.
        label_index: Each example's position in `labels`.
        labels: The example set's names. Use `names`.
        at: When the signals were recorded.
        is_ensemble: Whether the arrays have a member axis.
        architecture: The model's structure.

    Examples:
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT SUM_SQUARED")], rand_range=0)
        >>> examples = lj.Examples.from_arrays(targets={"output": [[0], [1]]}, names=["a", "b"])
        >>> result = lj.evaluate(network.init(jax.random.key(0)), examples, record=["output"])
        >>> dict(zip(result.names, result.example_error.tolist()))
        {'a': 0.25, 'b': 0.25}
    """

    error: Array
    cost: Array
    correct: Array
    ticks: Array
    example_error: Array
    example_cost: Array
    example_correct: Array
    example_ticks: Array
    group_error: dict[str, Array]
    outputs: dict[str, Array]
    inputs: dict[str, Array]
    targets: dict[str, Array]
    external_inputs: dict[str, Array]
    output_derivs: dict[str, Array]
    input_derivs: dict[str, Array]
    events: Array
    polarity: Polarity | None
    final_state: NetworkState | None
    seed: AnyArray
    swept: dict[str, AnyArray]
    label_index: AnyArray | None
    labels: Labels | None = jax.tree.static()
    at: RecordPoint = jax.tree.static()
    is_ensemble: bool = jax.tree.static()
    architecture: Architecture = jax.tree.static()

    @property
    def names(self) -> list[str]:
        """The name of each example. It is empty where mapped example sets differ."""
        rows = np.asarray(self.label_index).reshape(-1, self.example_error.shape[-1])
        names = [
            [self.labels.names[index] if self.labels else "" for index in indices.tolist()]
            for indices in np.unique(rows, axis=0)
        ]
        # Example sets that were mapped over have a name only where they agree on it.
        return [column[0] if len(set(column)) == 1 else "" for column in zip(*names, strict=True)]

    @property
    def totals(self) -> Scores:
        """The four totals, as a named tuple."""
        return Scores(self.error, self.cost, self.correct, self.ticks)

    def member(self, index: MemberIndex) -> Result:
        """Return one member's part of an ensemble's result, or that of several.

        Args:
            index: A position on the member axis, a list of them, or a Boolean `[member]` mask.

        Returns:
            A result without a member axis, unless `index` is a list or a mask.
        """
        if np.ndim(self.error) > self.is_ensemble:
            raise ValueError("This result has mapped axes: select from to_xarray() instead.")
        member_count = len(self.error) if self.is_ensemble else None
        result = select_member(copy.replace(self, label_index=None), member_count, index)
        result = copy.replace(result, label_index=self.label_index)
        return (
            result if np.ndim(result.error) else copy.replace(result, swept={}, is_ensemble=False)
        )

    def to_xarray(self, **mapped_axes: ArrayLike) -> xarray.Dataset:
        """Convert the result to labelled arrays. This requires the `xarray` extra.

        Args:
            **mapped_axes: The name and coordinates of each axis that `vmap` or `lax.map` added,
                outermost first, as in `to_xarray(level=levels, repeat=range(50))`.

        Returns:
            A dataset with each example's scores, each group's error and polarity, and the
            recorded signals.
        """
        require_extra("xarray", "xarray")
        leading_dims = (*mapped_axes, "member") if self.is_ensemble else tuple(mapped_axes)
        if np.ndim(self.error) != len(leading_dims):
            raise ValueError(
                f"This result has {np.ndim(self.error) - self.is_ensemble} mapped axes, and "
                f"{len(mapped_axes)} were named. Name each, as in to_xarray(level=levels)."
            )
        variables = self._collect_variables(leading_dims)
        dims = [dim for dims, _ in variables.values() for dim in dims[len(mapped_axes) :]]
        names = [*variables, *dims, "name"]
        member_coords = (
            build_member_coords(self.seed, self.swept, names) if self.is_ensemble else {}
        )
        if duplicates := mapped_axes.keys() & {*names, *member_coords}:
            raise ValueError(
                f"The axis name {min(duplicates)!r} in `mapped_axes` is already the name of a "
                "variable, coordinate or dimension of the dataset. Choose another name."
            )
        dataset = xarray.Dataset(variables)
        coords: dict[str, object] = {str(d): np.arange(size) for d, size in dataset.sizes.items()}
        coords |= {name: _convert_to_labels(values) for name, values in mapped_axes.items()}
        coords["name"] = ("example", self.names)
        return dataset.assign_coords(coords | member_coords)

    def _collect_variables(
        self, leading_dims: tuple[str, ...]
    ) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        example_dims = (*leading_dims, "example")
        point_dims = example_dims
        if self.at is not RecordPoint.EXAMPLE:
            point_dims = (*example_dims, self.at.value)
        scores = Scores(
            self.example_error, self.example_cost, self.example_correct, self.example_ticks
        )
        variables = {name: (example_dims, values) for name, values in scores._asdict().items()}
        for group, values in self.group_error.items():
            variables[f"{group}.error"] = example_dims, values
        for group, mean in ({} if self.polarity is None else report(self.polarity)).items():
            variables[f"{group}.polarity"] = leading_dims, mean
        for signal in Signal:
            for group, values in getattr(self, signal).items():
                variables[f"{group}.{signal}"] = (*point_dims, f"{group}.unit"), values
        if self.at is RecordPoint.TICK:
            variables["event"] = point_dims, self.events
        return {name: (dims, np.asarray(values)) for name, (dims, values) in variables.items()}

    def _build_table(self) -> Table:
        title = f"Result on {format_count(self.example_error.shape[-1], 'example')}"
        if is_traced(self):
            return Table(title, (), [])
        totals = self.totals._asdict()
        rows = [(name, totals[name]) for name in get_displayed_scores(self.architecture)]
        if len(self.group_error) > 1:
            rows += [(f"error of {g}", np.sum(v, -1)) for g, v in self.group_error.items()]
        if self.polarity is not None:
            rows += [(f"polarity of {g}", v) for g, v in report(self.polarity).items() if g != BIAS]
        return Table(title, ("", "mean (range)" if np.ndim(self.error) else "value"), rows)


def get_displayed_scores(architecture: Architecture) -> list[str]:
    """Omit "correct" if no example can be correct, because a printed 0 would mislead."""
    has_criterion = any(group.criterion for group in architecture.groups)
    can_be_correct = has_criterion and not architecture.type.has_phases
    return [name for name in SCORE_NAMES if can_be_correct or name != "correct"]


def build_member_coords(
    seed: AnyArray, swept: Mapping[str, AnyArray], dataset_names: Iterable[str]
) -> dict[str, tuple[str, np.ndarray]]:
    if duplicates := swept.keys() & {"seed", *dataset_names}:
        raise ValueError(
            f"The swept setting {min(duplicates)!r} has the name of a variable, coordinate or "
            "dimension of the dataset. Rename the setting."
        )
    return {
        name: ("member", _convert_to_labels(values).reshape(-1, np.shape(values)[-1])[0])
        for name, values in {"seed": seed, **swept}.items()
    }


def _convert_to_labels(values: ArrayLike) -> np.ndarray:
    """Convert floats through text, so that a float32 0.1 is labelled 0.1."""
    values = np.asarray(values)
    return values.astype(str).astype(float) if values.dtype.kind == "f" else values
