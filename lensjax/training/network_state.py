"""The activity of a network between two ticks, as a pytree."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from lensjax.engine.block_state import has_separate_memory
from lensjax.engine.stepwise import GroupStates
from lensjax.network.architecture import BIAS, Architecture
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import validate_names


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class NetworkState:
    """The outputs and integrator memories of every group, for a batch of examples.

    `init_network_state` and `Result.final_state` provide one, and `run_tick` advances it.

    Attributes:
        groups: Each group's arrays. Use `outputs` and `replace_outputs`.
        tick: How many ticks have run, as an integer scalar.
        architecture: The structure of the model that the state belongs to.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 2)]).init(jax.random.key(0))
        >>> lj.init_network_state(model, batch_size=3)
        NetworkState(batch_size=3, groups=['hidden'])
    """

    groups: GroupStates
    tick: AnyArray
    architecture: Architecture = jax.tree.static()

    @property
    def outputs(self) -> dict[str, Array]:
        """Each group's outputs, `[example, unit]`, in the network's order and without the bias."""
        names = (name for name in self.architecture.groups_by_name if name != BIAS)
        return {name: self.groups[name].output for name in names}

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        return next(iter(self.groups.values())).output.shape[-2]

    def replace_outputs(self, outputs: Mapping[str, ArrayLike]) -> NetworkState:
        """Return a copy in which some groups have other outputs.

        The next tick reads the new values. A group whose last type is OUT_INTEGR also continues
        to integrate from them.

        Args:
            outputs: `[example, unit]` by group.

        Returns:
            The new state.

        Examples:
            >>> model = lj.Network([lj.Group("hidden", 2)]).init(jax.random.key(0))
            >>> state = lj.init_network_state(model).replace_outputs({"hidden": [[0, 1]]})
            >>> state.outputs["hidden"].tolist()
            [[0.0, 1.0]]
        """
        validate_names("group", outputs, self.groups)
        groups = dict(self.groups)
        for name, values in outputs.items():
            state = groups[name]
            output = jnp.asarray(values, state.output.dtype)
            if output.shape != state.output.shape:
                raise ValueError(
                    f"`outputs[{name!r}]` must be [example, unit], of shape {state.output.shape}, "
                    f"got {output.shape}."
                )
            if has_separate_memory(self.architecture, self.architecture.get_group(name)):
                state = state._replace(output_memory=(*state.output_memory[:-1], output))
            groups[name] = state._replace(output=output)
        return copy.replace(self, groups=groups)

    def __repr__(self) -> str:
        return f"NetworkState(batch_size={self.batch_size}, groups={list(self.outputs)})"


def validate_network_state(
    parameter: str, state: object, architecture: Architecture
) -> NetworkState:
    if not isinstance(state, NetworkState):
        raise TypeError(
            f"`{parameter}` must be a NetworkState from lj.init_network_state, got a "
            f"{type(state).__name__}."
        )
    if state.architecture != architecture:
        raise ValueError(
            f"`{parameter}` belongs to a model with other groups, projections or timing. Make a "
            "new one with lj.init_network_state(model)."
        )
    return state
