"""The execution plan: every static decision that compiled code depends on."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from jax import Array

from lensjax.engine.blocks import GroupBlock, ProjectionBlock
from lensjax.engine.parameter_layout import ParameterLayout
from lensjax.network.architecture import Architecture
from lensjax.utils.types import RecordPoint, Signal

type BlockArrays = dict[int, Array]
"""An `[example, unit]` array for each block index."""


class Strategy(Enum):
    """How the ticks of a microbatch are run and differentiated."""

    SINGLE_TICK = auto()  # Ordinary automatic differentiation of one tick.
    TICK_PARALLEL = auto()  # Each event lasts one tick, and no derivative crosses a tick.
    BPTT = auto()  # A loop over ticks, with backpropagation through time.
    BOLTZMANN = auto()  # Two phases, and their contrast as the derivative.


class RecordSpec(NamedTuple):
    """What a run returns besides its scores.

    Attributes:
        signals: Pairs of a signal and a group name.
        point: When those are recorded, or None to record nothing, not even the events.
        polarity_point: When polarity is observed, or None.
    """

    signals: tuple[tuple[Signal, str], ...] = ()
    point: RecordPoint | None = None
    polarity_point: RecordPoint | None = None


class Channel(NamedTuple):
    """One signal of one block."""

    signal: Signal
    block_index: int


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    """A hashable description of how one architecture runs on one kind of batch.

    Attributes:
        tick_count: The most ticks that an example can last.
        microbatch_size: How many examples run together.
        history_length: How many ticks of earlier examples `backprop_ticks` can reach.
        is_training: Selects `train_group_crit`, and a Boltzmann machine's positive phase.
    """

    architecture: Architecture
    layout: ParameterLayout
    strategy: Strategy
    tick_count: int
    microbatch_size: int
    history_length: int
    is_training: bool
    record_spec: RecordSpec

    @property
    def blocks(self) -> tuple[GroupBlock, ...]:
        return self.layout.blocks

    @property
    def projection_blocks(self) -> tuple[ProjectionBlock, ...]:
        return self.layout.projection_blocks

    @functools.cached_property
    def block_indices(self) -> dict[str, int]:
        """The index of each group's block."""
        return {name: index for index, block in enumerate(self.blocks) for name in block.slices}

    @functools.cached_property
    def dynamic_blocks(self) -> dict[int, GroupBlock]:
        """The blocks that are computed on each tick, by index."""
        return {index: block for index, block in enumerate(self.blocks) if not block.is_constant}

    @functools.cached_property
    def blocks_without_history(self) -> frozenset[int]:
        """With `lens_compatible`, the senders whose tick-0 outputs the gradient reads as 0."""
        architecture = self.architecture
        if not (architecture.lens_compatible and architecture.type.has_initial_tick):
            return frozenset()
        blocks = enumerate(self.blocks)
        return frozenset(i for i, block in blocks if not block.spec.has("USE_OUTPUT_HIST"))

    @functools.cached_property
    def is_twice_differentiable(self) -> bool:
        """Whether no value that the gradient depends on is hidden from an outer derivative."""
        architecture, hiding_types = (
            self.architecture,
            ["IN_COPY", "OUT_COPY", "TARGET_COPY", "KOHONEN"],
        )
        hiding_types += ["IN_INTEGR", "OUT_INTEGR"] if architecture.lens_compatible else []
        hides_values = any(group.has(*hiding_types) for group in architecture.groups)
        return self.strategy is Strategy.SINGLE_TICK and not (
            hides_values or architecture.has_carry
        )

    @functools.cached_property
    def recorded_channels(self) -> tuple[Channel, ...]:
        channels = (Channel(s, self.block_indices[name]) for s, name in self.record_spec.signals)
        return tuple(dict.fromkeys(channels))

    @functools.cached_property
    def polarity_channels(self) -> tuple[Channel, ...]:
        if self.record_spec.polarity_point is None:
            return ()
        indices = (index for index, block in enumerate(self.blocks) if block.spec.is_bounded)
        return tuple(Channel(Signal.OUTPUTS, index) for index in indices)

    @functools.cached_property
    def derivative_channels(self) -> tuple[Channel, ...]:
        return tuple(channel for channel in self.recorded_channels if channel.signal.is_derivative)

    @functools.cached_property
    def tick_channels(self) -> tuple[Channel, ...]:
        """The channels that the forward pass stores on every tick."""
        channels = [c for c in self.recorded_channels if needs_ticks(c, self.record_spec.point)]
        polarity_point = self.record_spec.polarity_point
        channels += [c for c in self.polarity_channels if needs_ticks(c, polarity_point)]
        return tuple(dict.fromkeys(c for c in channels if not c.signal.is_derivative))

    def split_by_group(self, arrays: Mapping[int, Array]) -> dict[str, Array]:
        """Slice the blocks' arrays along the unit axis, in the network's order of groups."""
        return {
            name: arrays[index][..., self.blocks[index].slices[name]]
            for name in self.architecture.groups_by_name
            if (index := self.block_indices[name]) in arrays
        }


def needs_ticks(channel: Channel, point: RecordPoint | None) -> bool:
    """Return false for an example's last outputs, which the final state provides."""
    return point is not RecordPoint.EXAMPLE or channel.signal is not Signal.OUTPUTS
