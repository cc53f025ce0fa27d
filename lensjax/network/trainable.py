"""Derivatives of 0 for the parameters that training may not change."""

import copy

import jax
import jax.numpy as jnp

from lensjax.network.model import Model


def detach_frozen_params(model: Model) -> Model:
    """Return the model with a derivative of 0 for each parameter that training may not change."""
    params = jax.tree.map(
        lambda values, mask: jnp.where(mask, values, jax.lax.stop_gradient(values)),
        model.params,
        model.trainable,
    )
    return copy.replace(model, params=params)
