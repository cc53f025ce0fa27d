"""Validation of arguments, with messages that name the parameter, its value and the remedy."""

import contextlib
import difflib
import importlib.util
import numbers
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, MappingView
from pathlib import Path
from typing import TypeGuard, cast

import jax
import numpy as np

from lensjax.utils.types import Names, PyTree

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_KEY_IMPLEMENTATION = "threefry2x32"


def format_unknown_name(kind: str, name: object, valid_names: Iterable[str]) -> str:
    """Return the message for a `name` that is not in `valid_names`, with the closest match."""
    spellings = {option.lower(): str(option) for option in valid_names}
    matches = difflib.get_close_matches(str(name).lower(), spellings, n=1)
    if matches:
        return f"Unknown {kind} {name!r}. Did you mean {spellings[matches[0]]!r}?"
    return f"Unknown {kind} {name!r}. Choose from: {', '.join(spellings.values()) or '(none)'}."


def validate_names(kind: str, names: Iterable[object], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise ValueError(format_unknown_name(kind, name, valid_names))


def match_option[T: str](kind: str, name: object, options: Iterable[T]) -> T:
    """Return the element of `options` that equals `name`, ignoring letter case."""
    options = list(options)
    for option in options:
        if option.lower() == str(name).lower():
            return option
    raise ValueError(format_unknown_name(kind, name, options))


def materialize_iterators(value: PyTree) -> PyTree:
    """Convert iterators, dict views and tuples to lists, at any depth of nesting."""
    if isinstance(value, list | tuple | Iterator | MappingView):
        return [materialize_iterators(item) for item in cast(Iterable[object], value)]
    return value


def list_names(names: Names) -> list[str]:
    """Return the names as a list. A set is sorted, because its order differs between processes."""
    if isinstance(names, set | frozenset):
        return sorted(names, key=str)
    return [names] if isinstance(names, str) else list(names)


def select_names(kind: str, names: Names, valid_names: Collection[str]) -> list[str]:
    """Expand a name, a list of names or "*" into a list without duplicates."""
    names = list_names(names)
    validate_names(kind, (name for name in names if name != "*"), valid_names)
    return list(valid_names) if "*" in names else list(dict.fromkeys(names))


def validate_count(parameter: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{parameter} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def validate_key(key: object) -> jax.Array:
    """Return `key` as a typed PRNG key. A raw `uint32[2]` key is converted."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == "uint32" and key.shape == (2,):
        return jax.random.wrap_key_data(jax.numpy.asarray(key), impl=_KEY_IMPLEMENTATION)
    if not is_key(key) or key.shape:
        raise TypeError(f"`key` must be one JAX key, such as jax.random.key(0), got {key!r}.")
    # Under `jax.vmap`, an rbg key draws the whole batch from its first element.
    if (implementation := str(jax.random.key_impl(key))) != _KEY_IMPLEMENTATION:
        raise ValueError(
            f"`key` must be of type {_KEY_IMPLEMENTATION!r}, got {implementation!r}. Use "
            f"jax.random.key(0, impl={_KEY_IMPLEMENTATION!r})."
        )
    return key


def is_key(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_traced(tree: PyTree) -> bool:
    """Return whether any leaf is a tracer, whose value cannot be validated."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require_extra(package: str, extra: str) -> None:
    """Raise an error that says what to install if the optional `package` is missing."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"This function requires {package}, from lensjax's {extra!r} extra: "
            f"pip install {package}"
        )


def warn_user(message: str) -> None:
    """Issue a `UserWarning` that is attributed to the first caller outside lensjax."""
    warnings.warn(message, skip_file_prefixes=(_PACKAGE_PREFIX,), stacklevel=2)


@contextlib.contextmanager
def add_error_context(kind: str, name: str) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the group or projection that caused it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{kind} {name!r}: {error}") from None
