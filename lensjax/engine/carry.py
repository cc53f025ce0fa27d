"""What one example leaves to the next, in a network with groups that are not reset."""

from typing import NamedTuple

from lensjax.engine.block_settings import BlockSettings
from lensjax.engine.block_state import BlockState, BlockStates, init_block_state
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.tick_history import TickHistory, init_tick_history


class Carry(NamedTuple):
    """Its arrays hold one example.

    Attributes:
        states: The state of each group that is not reset, by name.
        history: The last ticks, or None if the plan's `history_length` is 0.
    """

    states: dict[str, BlockState]
    history: TickHistory | None


def init_carry(plan: ExecutionPlan, settings: BlockSettings) -> Carry:
    if not plan.architecture.has_carry:
        return Carry({}, None)
    states = {index: init_block_state(plan, settings, index, 1) for index in plan.dynamic_blocks}
    history = init_tick_history(plan, states) if plan.history_length else None
    return build_carry(plan, states, history)


def build_carry(plan: ExecutionPlan, states: BlockStates, history: TickHistory | None) -> Carry:
    """A group with a carry is never packed, so its block holds only that group."""
    blocks = plan.dynamic_blocks.items()
    return Carry({b.spec.name: states[i] for i, b in blocks if b.spec.has_carry}, history)
