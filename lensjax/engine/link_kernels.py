"""The three ways to combine senders' outputs with a `[sender, receiver]` matrix."""

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.examples.storage import Patterns, SparsePatterns, to_dense

# Gathering rows of the weights is faster than a matrix product below this density of senders.
_MAX_GATHER_DENSITY = 1 / 32
# From this many examples on, matrix products give the derivatives of a distance faster.
_MIN_EXAMPLES_FOR_PRODUCTS = 4
_SENDERS_PER_STEP = 8


def compute_dot_product(senders: Patterns, weights: Array) -> Array:
    if (
        isinstance(senders, SparsePatterns)
        and senders.units.shape[-1] <= senders.size * _MAX_GATHER_DENSITY
    ):
        rows = jnp.take(weights, senders.units, axis=0, mode="clip")
        default = senders.default[..., None]
        column_sums = jax.lax.broadcast_to_rank(weights.sum(0), default.ndim)
        return default * column_sums + ((senders.values - default)[..., None] * rows).sum(-2)
    # By default, accelerators round the factors to 10 bits. A CPU never does, and requesting the
    # highest precision there can disable its fast kernel for one row.
    precision = "default" if jax.default_backend() == "cpu" else "highest"
    return jnp.matmul(to_dense(senders), weights, precision=precision)


def compute_constant_dot_product(senders: Patterns, weights: Array) -> Array:
    """Like `compute_dot_product`, with a faster weight gradient, but without forward mode."""
    if isinstance(senders, SparsePatterns):
        return compute_dot_product(senders, weights)
    return _compute_dense_dot_product(senders, weights)


def _compute_dense_vjp(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """JAX's rule computes the transposed weight gradient, which the update then reads slowly."""
    senders, weights = residuals
    outputs, derivatives = (rows.reshape(-1, rows.shape[-1]) for rows in (senders, cotangent))
    if weights.shape[0] > weights.shape[1] and len(outputs) > 1:
        # The longer axis fills the vector registers. The barriers keep XLA from transposing it.
        barrier = jax.lax.optimization_barrier
        weight_gradient = barrier(compute_dot_product(barrier(derivatives.T), outputs)).T
    else:
        weight_gradient = compute_dot_product(outputs.T, derivatives)
    return compute_dot_product(cotangent, weights.T), weight_gradient


_compute_dense_dot_product = jax.custom_vjp(compute_dot_product)
_compute_dense_dot_product.defvjp(
    lambda *factors: (compute_dot_product(*factors), factors), _compute_dense_vjp
)


def compute_distance(senders: Array, weights: Array, links: Array) -> Array:
    """Return the squared distances. Expanding the square would misorder nearly equal ones."""
    if len(senders) < _MIN_EXAMPLES_FOR_PRODUCTS:
        return _square_differences(senders[:, :, None], weights[None], links[None]).sum(1)
    return _sum_squared_differences(senders, weights, links)


def _square_differences(senders: Array, weights: Array, links: Array) -> Array:
    return jnp.where(links, jnp.square(weights - senders), 0)


@jax.custom_jvp
def _sum_squared_differences(senders: Array, weights: Array, links: Array) -> Array:
    """Accumulate a few senders at a time, which XLA vectorizes better than one reduction."""

    def split_senders(values: Array) -> Array:
        padded = jnp.pad(values, [(0, -len(values) % _SENDERS_PER_STEP), (0, 0), (0, 0)])
        return padded.reshape(-1, _SENDERS_PER_STEP, *values.shape[1:])

    def accumulate(total: Array, operands: tuple[Array, ...]) -> tuple[Array, None]:
        return sum(map(_square_differences, *operands, strict=True), total), None

    operands = senders.T[:, :, None], weights[:, None], links[:, None]
    zeros = jnp.zeros((len(senders), weights.shape[1]), weights.dtype)
    return jax.lax.scan(accumulate, zeros, tuple(map(split_senders, operands)))[0]


@_sum_squared_differences.defjvp
def _sum_squared_differences_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    (senders, weights, links), (senders_tangent, weights_tangent, _) = primals, tangents
    # Subtracting a common center leaves the differences unchanged, and reduces cancellation.
    center = jax.lax.stop_gradient(senders.mean(0))
    x, w = senders - center[None], jnp.where(links, weights - center[:, None], 0)
    w_tangent = jnp.where(links, weights_tangent, 0)
    half_tangent = (
        compute_dot_product(x * senders_tangent, links.astype(x.dtype))
        - compute_dot_product(senders_tangent, w)
        - compute_dot_product(x, w_tangent)
        + (w * w_tangent).sum(0)[None]
    )
    return _sum_squared_differences(*primals), 2 * half_tangent


def compute_product(senders: Array, weights: Array, links: Array) -> Array:
    return jnp.where(links[None], weights[None] * senders[:, :, None], 1).prod(1)
