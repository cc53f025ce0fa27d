"""The scores of a run's updates and of its periodic tests."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from lensjax.engine.recording import SCORE_NAMES
from lensjax.polarity import report
from lensjax.training.result import Result
from lensjax.training.run import ScoreSeries, list_scores
from lensjax.utils.series import extend_series


def append_updates(
    history: ScoreSeries, metrics: np.ndarray, polarity_groups: Sequence[str]
) -> ScoreSeries:
    """Append `[..., update, metric]`: the scores, followed by the polarity of each group."""
    columns, length = np.moveaxis(metrics, -1, 0), np.shape(history.get("error", ()))[-1]
    scores = dict(zip(SCORE_NAMES, columns, strict=False))
    polarity = dict(zip(polarity_groups, columns[len(SCORE_NAMES) :], strict=True))
    previous_polarity = history.get("polarity", {})
    polarity |= {
        g: np.full_like(columns[0], np.nan) for g in previous_polarity if g not in polarity
    }
    history = _extend_all(history, length, scores)
    if polarity:
        history["polarity"] = _extend_all(previous_polarity, length, polarity)
    return history


def append_test(
    tests: ScoreSeries, update: int, result: Result, metrics: Mapping[str, np.ndarray]
) -> ScoreSeries:
    """Append to one set's series. A metric that only earlier calls computed is NaN."""

    def append(series: ScoreSeries, values: Mapping[str, ArrayLike]) -> ScoreSeries:
        columns = {name: np.asarray(value)[..., None] for name, value in values.items()}
        return _extend_all(series, np.shape(tests.get("update", ()))[-1], columns)

    means = {} if result.polarity is None else report(result.polarity)
    polarity = append(tests.get("polarity", {}), means)
    absent = dict.fromkeys(list_scores(tests), np.full_like(result.error, np.nan))
    values = {"update": update, **absent, **result.totals._asdict(), **metrics}
    return append(tests, values) | {"polarity": polarity}


def _extend_all(series: ScoreSeries, length: int, columns: Mapping[str, np.ndarray]) -> ScoreSeries:
    """A score that `series` lacks is NaN for the first `length` entries."""

    def get_previous(name: str, values: np.ndarray) -> np.ndarray:
        if name in series:
            return series[name]
        return np.full((*values.shape[:-1], length), np.nan if length else 0, values.dtype)

    return {name: extend_series(get_previous(name, x), x) for name, x in columns.items()}
