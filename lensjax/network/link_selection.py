"""Selections of links by source, target, name and receiving units.

A selector is text, so that it is valid wherever a projection's name is: in a list of names, as a
static argument, in the path of a sweep or schedule, and in a saved file.
"""

import ast
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lensjax.utils.types import Names
from lensjax.utils.validation import is_traced, list_names, materialize_iterators

_PREFIX = "links("


class LinkSelection(NamedTuple):
    """A parsed selector. None matches everything."""

    source: list[str] | str | None = None
    target: list[str] | str | None = None
    name: list[str] | str | None = None
    units: list[int] | list[bool] | None = None

    def build_unit_mask(self, group: str, size: int) -> np.ndarray:
        """Return which units of the receiving `group` are selected."""
        units = np.ones(size, bool) if self.units is None else np.array(self.units)
        is_mask = units.dtype == bool
        if len(units) != size if is_mask else units.max() >= size:
            raise ValueError(
                f"`units` must be indices below {size}, or a mask of that length, for the "
                f"receiving group {group!r}, got {self.units}."
            )
        return units if is_mask else np.isin(np.arange(size), units)


def select_links(
    source: Names | None = None,
    target: Names | None = None,
    name: Names | None = None,
    units: ArrayLike | Iterable[int] | None = None,
) -> str:
    """Select the links that meet all the given conditions.

    A selection that matches no projection raises `ValueError` where it is used.

    Args:
        source: The sending group, or several. "bias" selects the biases.
        target: The receiving group, or several.
        name: A projection's `name` or key, or several.
        units: Distinct indices of receiving units, or a Boolean `[unit]` mask. They apply to the
            target of each selected projection.

    Returns:
        A selector, which is accepted wherever projections are named. A list of selectors and
        names is their union. In `sweep` and `schedules`, write `f"{links}.learning_rate"`.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)]).init(jax.random.key(0))
        >>> links = lj.select_links(source="bias", units=[0, 2])
        >>> lj.freeze(model, links).get("frozen", "bias->hidden").tolist()
        [[1.0, 0.0, 1.0]]
    """
    conditions: dict[str, object] = {
        parameter: _validate_condition(parameter, names)
        for parameter, names in {"source": source, "target": target, "name": name}.items()
        if names is not None
    }
    if units is not None:
        conditions["units"] = _validate_units(units)
    return f"{_PREFIX}{', '.join(f'{key}={value!r}' for key, value in conditions.items())})"


@functools.lru_cache(maxsize=256)
def parse_selector(text: str) -> LinkSelection | None:
    """Return the selection, or None if `text` is not a result of `select_links`."""
    if not (isinstance(text, str) and text.startswith(_PREFIX)):
        return None
    try:
        match ast.parse(text, mode="eval").body:
            case ast.Call(args=[], keywords=keywords):
                return LinkSelection(**{str(k.arg): ast.literal_eval(k.value) for k in keywords})
    except SyntaxError, TypeError, ValueError:
        pass
    return None


def _validate_condition(parameter: str, names: Names) -> list[str] | str:
    values = list_names(names) if isinstance(names, Iterable) else [names]
    if not values or not all(isinstance(value, str) for value in values):
        raise ValueError(
            f"`{parameter}` must be a name or a non-empty list of names, got {names!r}."
        )
    return str(values[0]) if len(values) == 1 else list(map(str, values))


def _validate_units(units: ArrayLike | Iterable[int]) -> list[int] | list[bool]:
    units = sorted(units) if isinstance(units, set | frozenset) else materialize_iterators(units)
    if is_traced(units):
        raise TypeError(
            "`units` must not be traced. For a traced lesion, pass a Boolean mask as `links` of "
            "lj.lesion_links."
        )
    array = np.atleast_1d(units)
    is_mask = array.dtype == bool
    if not (array.any() if is_mask else array.size):
        raise ValueError(f"`units` must select at least one unit, got {units!r}.")
    are_indices = array.dtype.kind in "iu" and array.min() >= 0
    if array.ndim > 1 or not (is_mask or (are_indices and len(np.unique(array)) == len(array))):
        raise ValueError(
            f"`units` must be distinct non-negative integers or a Boolean mask, got {units!r}."
        )
    values: list[int] = array.tolist()
    return values
