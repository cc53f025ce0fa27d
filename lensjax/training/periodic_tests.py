"""The example sets and user metrics that `train` evaluates periodically."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from lensjax.examples.example_set import Examples
from lensjax.network.model import Model
from lensjax.training.evaluation import evaluate
from lensjax.training.history import append_test
from lensjax.training.result import Result
from lensjax.training.run import RESERVED_NAMES, UNNAMED, Run, ScoreSeries, join_tests, split_tests
from lensjax.training.validation import validate_examples
from lensjax.utils.arrays import get_default_float

type Metric = Callable[[Result, Examples], ArrayLike]


class PeriodicTests(NamedTuple):
    """`sets` has the key `UNNAMED` for a set that was given without a name."""

    sets: dict[str, Examples]
    metrics: dict[str, Metric]

    def run(self, run: Run, key: Array | None, mesh: Mesh | None) -> ScoreSeries:
        """Return `run.tests`, extended by the scores of `run.model`."""
        series = split_tests(run.tests)
        for name, examples in self.sets.items():
            result, values = self._score(run.model, examples, key, mesh)
            series[name] = append_test(series.get(name, {}), run.length, result, values)
        return join_tests(series)

    def probe_metrics(self, model: Model, key: Array | None, mesh: Mesh | None) -> np.ndarray:
        """Return every metric on every set, so that an invalid one fails before any training."""
        if not self.metrics:
            return np.array([])
        scores = [self._score(model, self.sets[name], key, mesh)[1] for name in sorted(self.sets)]
        return np.array([values[name] for values in scores for name in sorted(values)])

    def _score(
        self, model: Model, examples: Examples, key: Array | None, mesh: Mesh | None
    ) -> tuple[Result, dict[str, np.ndarray]]:
        """Return the test pass, and each metric as a scalar or `[member]`."""
        if not self.metrics:
            return evaluate(model, examples, key=key, mesh=mesh), {}
        groups = list(model.target_sizes)
        record = {"outputs": groups, "targets": groups}
        result = jax.device_get(evaluate(model, examples, record=record, key=key, mesh=mesh))
        members = [result] if model.members is None else map(result.member, range(model.members))
        rows = [[self._call_metric(name, x, examples) for name in self.metrics] for x in members]
        columns = np.array(rows, get_default_float()).T.reshape(-1, *np.shape(model.seed))
        return result, dict(zip(self.metrics, columns, strict=True))

    def _call_metric(self, name: str, result: Result, examples: Examples) -> np.ndarray:
        value = np.asarray(self.metrics[name](result, examples))
        if value.ndim or value.dtype.kind not in "biuf":
            raise ValueError(
                f"`metrics[{name!r}]` must return a numeric scalar, got shape {value.shape} and "
                f"dtype {value.dtype}. Reduce over the examples, for example with `.mean()`."
            )
        return value


def build_periodic_tests(
    run: Run,
    training_set: Examples,
    test: Examples | Mapping[str, Examples] | None,
    metrics: Mapping[str, Metric] | None,
) -> PeriodicTests:
    """Validate the arguments of `train`. Metrics without a test set apply to the training set."""
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError(
            f"`metrics` must be a dict of functions of (result, examples), got {metrics!r}."
        )
    previous_series = split_tests(run.tests)
    if isinstance(test, Mapping):
        _validate_keys("test", test, {*RESERVED_NAMES, *previous_series.get(UNNAMED, ())})
        sets = dict(test)
    else:
        sets = {} if test is None else {UNNAMED: test}
    if metrics and not sets:
        sets = {UNNAMED: training_set}
    _validate_keys(
        "metrics", metrics, {*RESERVED_NAMES, *(previous_series if UNNAMED in sets else ())}
    )
    for examples in sets.values():
        validate_examples(run.model, examples)
    return PeriodicTests(sets, dict(metrics))


def _validate_keys(parameter: str, values: Mapping[str, object], used_names: set[str]) -> None:
    for name in values:
        if not isinstance(name, str) or not name or name in used_names:
            raise ValueError(
                f"Each key of `{parameter}` must be a nonempty string other than "
                f"{', '.join(sorted(used_names - {UNNAMED}))}, got {name!r}."
            )
