"""A training run: a model, its history, and the state that is needed to continue exactly."""

import copy
from dataclasses import dataclass, field
from enum import StrEnum

import jax
import numpy as np
lazy import xarray

from lensjax.engine.block_state import BlockState
from lensjax.engine.recording import SCORE_NAMES
from lensjax.examples.sampling import Order
from lensjax.network.description import SettingValue
from lensjax.network.members import MemberIndex, parse_member_index
from lensjax.network.model import Model
from lensjax.polarity import Polarity
from lensjax.training.result import build_member_coords, get_displayed_scores
from lensjax.training.validation import validate_model
from lensjax.utils.arrays import to_host
from lensjax.utils.series import count_valid
from lensjax.utils.tables import Table, Tabular, format_count
from lensjax.utils.types import Names, PyTree
from lensjax.utils.validation import require_extra

type ScoreSeries = dict[str, PyTree]
"""An array for each score, and under "polarity" a dict with an array for each group."""


UNNAMED = ""
RESERVED_NAMES = ("update", "polarity", *SCORE_NAMES)


class StopReason(StrEnum):
    """Why a call of `train` ended. A `Run` holds the string values."""

    UPDATES = "updates"
    CRITERION = "criterion"
    DIVERGED = "diverged"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True, eq=False, repr=False)
class Run(Tabular):
    """The result of `train`, which `train` can continue. `Run(model)` has had no updates.

    In an ensemble, each array has a leading member axis. A member's history is NaN after it has
    stopped, and its tests use the weights that it stopped with.

    Attributes:
        model: The trained model.
        history: "error", "cost", "correct" and "ticks" of each update's batch, as `[update]`, and
            "polarity" by group if that was tracked. The arrays are read-only, because a continued
            run shares their memory.
        tests: The same for each periodic evaluation, its "update", and each user metric. A named
            test set has such a dict under its name.
        reason: Why the last call ended: "updates", "criterion", "diverged", "callback" or
            "interrupted".
        polarity: The statistics over all tracked updates, or None.
        opt_state: The optimizer's state.
        key: The PRNG key of noise and random orders.
        carry: The state of the groups that are not reset between examples.
        positions: How many examples of each set have been presented, by the set's fingerprint.
        config_digest: A digest of the last call's arguments. A member that reached its criterion
            stays stopped while this is unchanged.
        tick_history: The last ticks, through which `backprop_ticks` reaches earlier examples.
        batch_size: The last call's `batch_size`, which the next call keeps. None is the whole set.
        order: The last call's `order`, which the next call keeps.
        stage_names: The algorithm of each part of `opt_state`, by pytree path.
        optimizer_fingerprint: Extends `config_digest` to an optax optimizer, if a member reached
            its criterion.
        criterion_counts: How many batches in succession have been at criterion, if
            `min_crit_batches` is above 1.
        is_stopped_by_callback: Which members a callback stopped individually, or None.

    Examples:
        >>> run = lj.Run(lj.Network([lj.Group("output", 1, "OUTPUT")]).init(jax.random.key(0)))
        >>> run.updates, run.reason
        (0, 'updates')
    """

    model: Model
    history: ScoreSeries = field(default_factory=dict)
    tests: ScoreSeries = field(default_factory=dict)
    reason: str | np.ndarray = StopReason.UPDATES.value
    polarity: Polarity | None = None
    opt_state: PyTree = None
    key: jax.Array | None = None
    carry: dict[str, BlockState] = field(default_factory=dict)
    positions: dict[str, np.ndarray] = field(default_factory=dict)
    config_digest: str = ""
    tick_history: dict[str, PyTree] = field(default_factory=dict)
    batch_size: int | None = None
    order: str = Order.ORDERED.value
    stage_names: dict[str, str] = field(default_factory=dict)
    optimizer_fingerprint: np.ndarray | None = None
    criterion_counts: np.ndarray | None = None
    is_stopped_by_callback: np.ndarray | None = None

    @property
    def updates(self) -> int | np.ndarray:
        """How many updates the run has had, or each member has."""
        errors = self.history.get("error", np.zeros((*np.shape(self.model.seed), 0)))
        counts = count_valid(errors)
        return int(counts) if self.model.members is None else counts

    @property
    def length(self) -> int:
        """The length of the history, which is the update count of a member that never stopped."""
        return np.shape(self.history.get("error", ()))[-1]

    def replace(self, **changes: PyTree) -> Run:
        """Return a copy with some fields replaced.

        Args:
            **changes: New values of fields. A new `model` lets members that stopped at their
                criterion continue.

        Returns:
            The new run.
        """
        if "model" in changes:
            changes.setdefault("config_digest", "")
        if "opt_state" in changes:
            changes.setdefault("stage_names", {})
        return copy.replace(self, **changes)

    def set(self, where: Names | None = None, /, **values: SettingValue) -> Run:
        """Return a copy with some of the model's numeric settings changed.

        Args:
            where: Groups or projections, or None for the network.
            **values: The new values. None restores the inherited value.

        Returns:
            The new run.
        """
        return self.replace(model=self.model.set(where, **values))

    def member(self, index: MemberIndex) -> Run:
        """Return one member of an ensemble's run, or several.

        Args:
            index: A position on the member axis, a list of them, or a Boolean `[member]` mask.

        Returns:
            The run of a single model, without the updates during which it was stopped. A list or
            a mask gives the run of an ensemble.
        """
        indices = parse_member_index(index, self.model.members)
        model = self.model.member(indices)

        def select[T](tree: T) -> T:
            return jax.tree.map(lambda leaf: to_host(leaf)[indices], tree)

        history = select(self.history)
        tests = {
            name: select({key: x for key, x in series.items() if key != "update"})
            | {"update": series["update"]}
            for name, series in split_tests(self.tests).items()
        }
        reason = np.broadcast_to(self.reason, np.shape(self.model.seed))[indices]
        if not model.members:
            was_updated = ~np.isnan(history.get("error", ()))
            history = jax.tree.map(lambda values: values[was_updated], history)
            tests = {name: _remove_stopped_tests(x, was_updated) for name, x in tests.items()}
        return copy.replace(
            self,
            model=model,
            history=history,
            tests=join_tests(tests),
            reason=reason if model.members else str(reason),
            polarity=select(self.polarity),
            opt_state=select(self.opt_state),
            carry=select(self.carry),
            tick_history=select(self.tick_history),
            positions=select(self.positions),
            criterion_counts=select(self.criterion_counts),
            is_stopped_by_callback=select(self.is_stopped_by_callback) if model.members else None,
        )

    def to_xarray(self) -> xarray.Dataset:
        """Convert the history and the tests to labelled arrays. This requires the `xarray` extra.

        Returns:
            A dataset with each score along `update`, and each test score, such as `test_error`,
            along `test_update`. A set named "words" has `test_words_error` and `test_words_update`.
        """
        require_extra("xarray", "xarray")
        leading_dims = () if self.model.members is None else ("member",)
        variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
        coords: dict[str, object] = {"update": np.arange(1, self.length + 1)}
        series_by_prefix = {"": self.history}
        for name, series in split_tests(self.tests).items():
            prefix = f"test_{name}_" if name else "test_"
            series_by_prefix[prefix], coords[f"{prefix}update"] = series, series["update"]
        for prefix, series in series_by_prefix.items():
            arrays = {f"{g}.{prefix}polarity": v for g, v in series.get("polarity", {}).items()}
            arrays |= {prefix + name: series[name] for name in list_scores(series)}
            dims = (*leading_dims, f"{prefix}update")
            if repeated_names := arrays.keys() & variables.keys():
                raise ValueError(
                    f"Two scores would both be named {min(repeated_names)!r}. Rename a test set or "
                    "a metric, or read `run.tests`."
                )
            variables |= {name: (dims, values) for name, values in arrays.items()}
        coords["reason"] = (leading_dims, np.broadcast_to(self.reason, np.shape(self.model.seed)))
        if self.model.members is not None:
            coords["member"] = np.arange(self.model.members)
            coords |= build_member_coords(self.model.seed, self.model.swept, [*variables, *coords])
        return xarray.Dataset(variables, coords)

    def _build_table(self) -> Table:
        is_ensemble = self.model.members is not None
        reasons = [
            f"{reason} ({count})" if is_ensemble else str(reason)
            for reason, count in zip(*np.unique(self.reason, return_counts=True), strict=True)
        ]
        rows: list[tuple[str, object]] = [("updates", self.updates)]
        rows.append(("ended by", ", ".join(reasons)))
        names = [name for name in get_displayed_scores(self.model.architecture) if name != "ticks"]
        if self.length:
            was_updated = ~np.isnan(self.history["error"])
            last_index = self.length - 1 - np.argmax(was_updated[..., ::-1], -1, keepdims=True)
            for name in names:
                values = np.take_along_axis(self.history[name], last_index, -1)[..., 0]
                rows.append((f"last {name}", values))
        for set_name, series in split_tests(self.tests).items():
            update, metrics = series["update"][-1], list_scores(series)[len(SCORE_NAMES) :]
            rows += [
                (f"{set_name or 'test'} {name} at update {update}", series[name][..., -1])
                for name in (*names, *metrics)
            ]
        title = f"Run of {format_count(self.model.members or 1, 'model')}"
        return Table(title, ("", "mean (range)" if is_ensemble else "value"), rows)


def split_tests(tests: ScoreSeries) -> dict[str, ScoreSeries]:
    """Return the series of each test set. One that was given without a name is under `UNNAMED`."""
    named = {name: x for name, x in tests.items() if name != "polarity" and isinstance(x, dict)}
    unnamed = {name: x for name, x in tests.items() if name not in named}
    return ({UNNAMED: unnamed} if unnamed else {}) | named


def join_tests(series_by_set: dict[str, ScoreSeries]) -> ScoreSeries:
    """Invert `split_tests`."""
    named = {name: series for name, series in series_by_set.items() if name and series}
    return series_by_set.get(UNNAMED, {}) | named


def list_scores(series: ScoreSeries) -> list[str]:
    """Return the names of LENS's scores in `series`, followed by those of user metrics."""
    metrics = [name for name in series if name not in RESERVED_NAMES]
    return [name for name in SCORE_NAMES if name in series] + metrics


def _remove_stopped_tests(series: ScoreSeries, was_updated: np.ndarray) -> ScoreSeries:
    history_indices = series["update"] - 1
    series = series | {"update": np.cumsum(was_updated)[history_indices]}
    is_current = was_updated[history_indices]
    return jax.tree.map(lambda x: x[is_current], series) if is_current.any() else {}


def get_model(model_or_run: Model | Run) -> Model:
    return validate_model(model_or_run.model if isinstance(model_or_run, Run) else model_or_run)


def replace_model[T: (Model, Run)](model_or_run: T, model: Model) -> T:
    """Return `model`, or the run with `model` in it."""
    return model_or_run.replace(model=model) if isinstance(model_or_run, Run) else model
