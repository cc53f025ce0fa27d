"""Type aliases and enums that several packages share."""

import os
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

import jax
import numpy as np

type PyTree = Any
"""An arbitrary pytree of arrays."""

type AnyArray = jax.Array | np.ndarray
"""An array on a device or on the host."""

type Names = str | Iterable[str]
"""One name, several names, or "*" for all."""

type FilePath = str | os.PathLike[str]


class NetworkType(StrEnum):
    """How the groups of a network are updated on a tick, and how derivatives cross ticks."""

    STANDARD = "STANDARD"
    SRBPTT = "SRBPTT"
    CONTINUOUS = "CONTINUOUS"
    BOLTZMANN = "BOLTZMANN"

    @property
    def is_synchronous(self) -> bool:
        """Whether every group reads the outputs of the previous tick."""
        return self in (NetworkType.CONTINUOUS, NetworkType.BOLTZMANN)

    @property
    def has_initial_tick(self) -> bool:
        """Whether the initial state is recorded and counted as tick 0."""
        return self is NetworkType.CONTINUOUS

    @property
    def has_phases(self) -> bool:
        """Whether an event consists of a positive and a negative phase."""
        return self is NetworkType.BOLTZMANN

    @property
    def truncates_derivatives(self) -> bool:
        """Whether `backprop_ticks` limits how many ticks a derivative crosses."""
        return self is NetworkType.STANDARD


class Signal(StrEnum):
    """A value that each unit has on each tick."""

    OUTPUTS = "outputs"
    INPUTS = "inputs"
    TARGETS = "targets"
    EXTERNAL_INPUTS = "external_inputs"
    OUTPUT_DERIVS = "output_derivs"
    INPUT_DERIVS = "input_derivs"

    @property
    def is_derivative(self) -> bool:
        return self in (Signal.OUTPUT_DERIVS, Signal.INPUT_DERIVS)


class RecordPoint(StrEnum):
    """When a value is recorded: at the end of each example or event, or on every tick."""

    EXAMPLE = "example"
    EVENT = "event"
    TICK = "tick"
