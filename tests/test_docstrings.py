"""The docstring of every public function and class names its parameters and has an example."""

import doctest
import inspect
import re

import pytest

import lensjax as lj
from lensjax import plot

PUBLIC_CALLABLES = [
    pytest.param(getattr(module, name), id=f"{module.__name__}.{name}")
    for module in (lj, lj.metrics, lj.polarity, plot)
    for name in module.__all__
    if callable(getattr(module, name))
]


def get_parameter_names(function_or_class):
    try:
        parameters = inspect.signature(function_or_class).parameters
    except ValueError:  # An exception class that inherits a built-in constructor has no signature.
        return []
    return [name for name in parameters if not name.startswith("_")]


@pytest.mark.parametrize("function_or_class", PUBLIC_CALLABLES)
def test_docstring_names_every_parameter(function_or_class):
    words = set(re.findall(r"\w+", function_or_class.__doc__ or ""))
    assert words
    assert [name for name in get_parameter_names(function_or_class) if name not in words] == []


@pytest.mark.parametrize("function_or_class", PUBLIC_CALLABLES)
def test_docstring_has_doctest_example(function_or_class):
    assert doctest.DocTestParser().get_examples(function_or_class.__doc__ or "")
