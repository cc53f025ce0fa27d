"""Sets that are created from traced arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj
from lensjax import Examples, OneHot
from lensjax.examples.dataset_spec import DatasetSpec

KEY = jax.random.key(0)
INPUTS, TARGETS = np.random.default_rng(0).random((2, 3, 2), np.float32)
EXAMPLES = Examples.from_arrays({"input": INPUTS})


@pytest.mark.parametrize(
    ("options", "max_time"), [({}, 1), ({"type": "CONTINUOUS", "intervals": 3}, 3)]
)
def test_gradient_by_inputs_agrees_with_finite_differences(options, max_time):
    groups = [lj.Group("input", 2, "INPUT"), lj.Group("output", 2, "OUTPUT")]
    model = lj.Network(groups, [lj.connect("input", "output")], **options).init(KEY)

    def compute_loss(inputs, targets):
        examples = Examples.from_arrays({"input": inputs}, {"output": targets})
        return lj.loss(model, examples.with_timing(max=max_time))

    step = 0.02
    offsets = step * np.eye(INPUTS.size, dtype=np.float32).reshape(-1, *INPUTS.shape)
    inputs = np.concatenate([INPUTS[None], INPUTS + offsets, INPUTS - offsets])
    differentiate = jax.jit(jax.vmap(jax.value_and_grad(compute_loss), (0, None)))
    losses, gradients = jax.device_get(differentiate(inputs, TARGETS))
    upper_losses, lower_losses = losses[1:].reshape(2, *INPUTS.shape)
    assert_allclose(gradients[0], (upper_losses - lower_losses) / (2 * step), atol=1e-3)
    assert_allclose(losses[0], compute_loss(INPUTS, TARGETS), rtol=1e-5)


@pytest.mark.parametrize(
    "arrange_values",
    [
        lambda x: x,
        lambda x: x > 0.5,
        lambda x: x[..., None],
        lambda x: [x[:1], [[1, np.nan]] * 3, x[1:]],
        lambda x: [[x[0, 0], 1], [0, 1], [2, x[1, 1]]],
    ],
)
def test_traced_set_has_the_batches_of_a_concrete_set(arrange_values):
    def gather_fields(values, frequency):
        examples = Examples.from_arrays({"in": arrange_values(values)}, frequency=frequency)
        batch = (examples[1:] + examples.with_default_timing(max=2)).batch()
        return batch.inputs["in"], batch.times, batch.num_events, batch.frequency

    actual = jax.jit(gather_fields)(INPUTS, np.arange(3))
    expected = jax.jit(lambda: gather_fields(INPUTS, np.arange(3)))()
    jax.tree.map(lambda x, y: assert_array_equal(x, y, strict=True), actual, expected)


def test_traced_inputs_are_not_assumed_complete():
    examples = jax.eval_shape(lambda x: Examples.from_arrays({"a": x, "b": INPUTS}), INPUTS)
    assert examples.spec == DatasetSpec({"b"}, {(1,)})


def test_mapped_constructor_returns_a_stack():
    stack = jax.vmap(lambda x: Examples.from_arrays({"in": x}))(np.stack([INPUTS, TARGETS]))
    inputs = jax.jit(jax.vmap(lambda examples: examples.batch().inputs["in"][:, 0]))(stack)
    assert_array_equal(inputs, [INPUTS, TARGETS])


@pytest.mark.parametrize(
    ("use_tracer", "message"),
    [
        (lambda x: Examples.from_arrays({"in": OneHot(x, 3)}), r"units` must be concrete.*one_hot"),
        (lambda x: Examples.from_arrays({"in": OneHot([0], x[0])}), r"size` must be an integer"),
        (lambda x: Examples.from_arrays({"in": INPUTS}, names=x), "`names` must be concrete"),
        (lambda x: Examples.from_arrays({"in": x}), r"got shape \(3,\)"),
        (lambda x: Examples.from_arrays({"in": [x, x[1:]]}), "the same shape for every event"),
        (lambda x: Examples.from_arrays({"in": INPUTS}, frequency=x[1:]), "`frequency` must be"),
        (lambda x: Examples.stack([Examples.from_arrays({"in": [x]})]), "sets` must be concrete"),
        (lambda x: EXAMPLES.with_timing(grace=x), "`grace` must be concrete"),
        (lambda x: EXAMPLES[x], "`index` must be concrete"),
        (lambda x: EXAMPLES.split(1, jax.random.key(x[0])), "`key` must be concrete"),
        (lambda x: jax.tree.map(jnp.copy, EXAMPLES)[:1], "`examples` must be concrete"),
        (lambda x: lj.batch_indices(EXAMPLES, x), "`update` must be an integer scalar"),
        (lambda x: lj.batch_indices(EXAMPLES, 0, x[0]), "`batch_size` must be an integer"),
    ],
)
def test_invalid_traced_arguments_are_rejected(use_tracer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(use_tracer, np.arange(3))
