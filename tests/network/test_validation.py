"""Invalid arguments raise errors that name them, and settings without effect issue warnings."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, Network, connect, copy_connect, elman_connect

KEY = jax.random.key(0)
INPUT_GROUP, OUTPUT_GROUP = Group("in", 2, "INPUT"), Group("out", 2, "OUTPUT")


def LOGISTIC(state, x):
    return 2 * x


def sum_units(state, x):
    return x.sum()


@pytest.mark.parametrize(
    ("types", "settings", "message"),
    [
        ("LOGISTC", {}, "Did you mean 'LOGISTIC'"),
        ("DELTA_COST", {}, "not support DELTA_COST"),
        ("EXT_INPUT_NOISE", {}, "not support EXT_INPUT_NOISE"),
        ("+DERIV_NOISE", {}, "not support DERIV_NOISE"),
        ("LOGISTIC TANH", {}, "one basic type"),
        ("OUT_NOISE TANH", {}, "must come first"),
        ("DISTANCE PRODUCT", {}, "one at most"),
        ("OUTPUT STANDARD_CRIT MAX_CRIT", {}, "Keep one"),
        ("SOFT_MAX ADAPTIVE_GAIN", {}, "ADAPTIVE_GAIN needs"),
        ("SUM_SQUARED", {}, "needs targets"),
        ("ELMAN", {}, "ELMAN_CLAMP has no source"),
        ("IN_COPY", {}, "IN_COPY has no source"),
        ("OUT_COPY", {}, "OUT_COPY has no source"),
        ("TARGET_COPY", {}, "TARGET_COPY has no source"),
        ("OUTPUT TANH", {}, "CROSS_ENTROPY needs"),
        ("OUTPUT EXPONENTIAL", {}, "CROSS_ENTROPY needs"),
        ("OUTPUT LINEAR CROSS_ENTROPY", {}, "CROSS_ENTROPY needs"),
        ("OUTPUT TANH", {"min_output": 0}, "CROSS_ENTROPY needs"),
        ("OUTPUT EXPONENTIAL", {"max_output": 1}, "CROSS_ENTROPY needs .* 0 to inf"),
        ("OUTPUT OUT_WINNER", {"min_output": -0.2}, "CROSS_ENTROPY needs .* -0.2 to 1"),
        ("OUTPUT TANH OUT_CROPPED", {}, "CROSS_ENTROPY needs"),
        ("OUTPUT LINEAR HARD_CLAMP CROSS_ENTROPY", {}, "CROSS_ENTROPY needs"),
        ("OUTPUT INTERACT_INTEGR", {"max_output": 2}, "CROSS_ENTROPY needs"),
        ("OUTPUT TANH DIVERGENCE", {}, "DIVERGENCE needs"),
        ("TANH CONV_QUAD_COST", {}, "CONV_QUAD_COST needs the range"),
        ("LINEAR LOGISTIC_COST", {}, "LOGISTIC_COST needs the range"),
        ("COSINE_COST", {"max_output": 2}, "COSINE_COST needs the range"),
        ("LINEAR_COST", {"output_cost_peak": 1}, "inside the group's range"),
        ("LINEAR OUT_WINNER", {}, "requires `min_output`"),
        ("LINEAR OUT_CROPPED", {}, "requires a bound"),
        ("KOHONEN", {}, "requires `num_columns`"),
        ("KOHONEN", {"num_columns": 3}, "must divide"),
        (LOGISTIC, {}, "give yours another name"),
        (sum_units, {}, "must preserve the shape"),
        ("", {"gian": 2}, "Did you mean 'gain'"),
        ("", {"gain": np.nan}, "must be finite"),
        ("", {"gain": "2"}, "must be a number"),
        ("", {"gain": abs}, "Pass a schedule"),
        ("", {"gain": [1, 2, 3]}, r"of shape \(2,\)"),
        ("", {"rand_range": -1}, "must be at least 0"),
        ("", {"min_output": 2}, "must be less than `max_output`"),
        ("", {"strength": 0.5}, "not of a group"),
        ("OUT_NOISE", {"noise": "pink"}, "Unknown noise"),
    ],
)
def test_invalid_group_is_named_in_error(types, settings, message):
    with pytest.raises(ValueError, match=f"Group 'odd': .*{message}"):
        Network([Group("odd", 2, types, **settings)])


@pytest.mark.parametrize(
    ("projection", "message"),
    [
        (connect("inn", "out"), "Unknown group 'inn'. Did you mean 'in'"),
        (elman_connect("in", "context"), "Unknown group 'context'"),
        (elman_connect("in", "out"), "Group 'out': No ELMAN_CLAMP is free"),
        (copy_connect("in", "out"), "Group 'out': No IN_COPY, OUT_COPY or TARGET_COPY is free"),
        (elman_connect("bias", "out"), "Group 'out': It has 2 units, but its source 'bias' has 1"),
        (connect("in", "bias"), "No projection can lead to the bias"),
        (connect("bias", "out"), "'out' has a bias already"),
        (connect("in", "out", name="in"), "both a group and a projection"),
        (connect("in", "out", mask=[[1, 0]]), r"'in->out': `mask` must be .* \(2, 2\)"),
        (connect("in", "out", weights=[1, 0]), r"'in->out': `weights` must be .* \(2, 2\)"),
        (connect("in", "out", learning_rate=[1, 2]), r"'in->out': `learning_rate` .* \(2, 2\)"),
        (connect("in", "out", "RANDOM", strength=2), "'in->out': `strength` must be in .0, 1."),
        (connect("in", "out", rate=1), "'in->out': Unknown setting 'rate'"),
        (connect("in", "out", gain=2), "'in->out': `gain` .* not of a projection"),
        (connect("in", "out", min_weight=1, max_weight=0), "'in->out': `min_weight` is above"),
    ],
)
def test_invalid_projection_is_named_in_error(projection, message):
    with pytest.raises(ValueError, match=message):
        Network([INPUT_GROUP, OUTPUT_GROUP], [projection])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Group("g", 0), "size of group 'g'"),
        (lambda: Group("g", 2.5), "size of group 'g'"),
        (lambda: Group("a->b", 1), "`name` must be"),
        (lambda: connect("a", "b", "SPARSE"), "Unknown projection pattern"),
        (lambda: connect("a", "b", mask=[[0.5]]), "only True and False"),
        (lambda: connect("a", "b", weights=[[np.inf]]), "must be finite"),
        (lambda: copy_connect("a", "b", "weights"), "Unknown field"),
        (lambda: Network([]), "at least one"),
        (lambda: Network([INPUT_GROUP, INPUT_GROUP]), "Two groups are named 'in'"),
        (lambda: Network([Group("bias", 1)]), "Two groups are named 'bias'"),
        (lambda: Network([OUTPUT_GROUP], type="RECURRENT"), "Unknown network type"),
        (lambda: Network([OUTPUT_GROUP], intervals=0), "`intervals` must be"),
        (lambda: Network([OUTPUT_GROUP], interval=2), "Did you mean 'intervals'"),
        (lambda: Network([OUTPUT_GROUP], momentum=0.5), "belongs to the optimizer"),
        (lambda: Network([OUTPUT_GROUP], min_output=0), "not of the network"),
        (
            lambda: Network(
                [INPUT_GROUP, Group("out", 2, "OUTPUT TARGET_COPY")],
                [copy_connect("in", "out")],
                type="BOLTZMANN",
            ),
            "Group 'out': .* cannot TARGET_COPY",
        ),
    ],
)
def test_invalid_description_is_rejected(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


@pytest.mark.parametrize(
    ("scope", "settings", "message"),
    [
        ("free", {"min_output": 0}, "'free' was built without a min_output"),
        ("free", {"max_output": 1}, "'free' was built without a max_output"),
        ("trained", {"gain": 2}, "'trained' trains its gains"),
        ("bias", {"init_output": 2}, "fixed at 1"),
        ("winner", {"min_output": -1}, "Group 'winner': CROSS_ENTROPY needs"),
        ("out", {"rand_range": 2}, "only when a model is made"),
        ("ot", {"gain": 2}, "Did you mean 'out'"),
    ],
)
def test_invalid_setting_change_is_rejected(scope, settings, message):
    groups = [Group("free", 2, "LINEAR"), Group("trained", 2, "ADAPTIVE_GAIN"), OUTPUT_GROUP]
    network = Network([*groups, Group("winner", 2, "OUTPUT OUT_WINNER")])
    with pytest.raises(ValueError, match=message):
        network.init(KEY).set(scope, **settings)


@pytest.mark.parametrize(
    ("types", "settings"),
    [
        ("LOGISTIC OUT_INTEGR", {"min_output": -0.2, "max_output": 2}),
        ("GAUSSIAN OUT_CROPPED", {"min_output": -1}),
        ("SOFT_MAX", {"min_output": -1}),
        ("LOGISTIC", {"min_output": None, "max_output": None}),
        ("TANH OUT_CROPPED", {"min_output": 0}),
        ("TANH OUT_WINNER", {"min_output": 0}),
        ("INTERACT_INTEGR", {}),
        (lj.output_type(lambda state, x: 1 / (1 + x**2)), {"min_output": 0, "max_output": 1}),
        (
            lj.output_type(lambda state, x: 1 / (1 + x**2), min_output=0, max_output=1),
            {"min_output": -0.2},
        ),
    ],
)
def test_logarithmic_error_accepts_types_with_outputs_in_range(types, settings):
    assert Network([Group("out", 2, "OUTPUT", types, **settings)]).group("out").errors


def test_cross_entropy_with_negative_min_output_equals_lens():
    network = Network(
        [INPUT_GROUP, Group("out", 2, "OUTPUT -BIASED", min_output=-0.2)],
        [connect("in", "out", rand_mean=0.5, rand_range=0)],
    )
    examples = lj.Examples.from_arrays({"in": [[1, 0]]}, {"out": [[1, 0]]})
    np.testing.assert_allclose(lj.evaluate(network.init(KEY), examples).error, 1.448154, rtol=2e-5)


def test_sweep_of_absent_bound_is_rejected():
    with pytest.raises(ValueError, match="'free' was built without a min_output"):
        lj.ensemble(Network([Group("free", 2, "LINEAR")]), KEY, sweep={"free.min_output": [0, 1]})


@pytest.mark.parametrize("run_function", [lj.evaluate, lj.loss])
@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        ({"in": [[0, 1, 0]]}, {}, "'in' has 2 units, but its inputs have 3"),
        ({"in": [[0, 1]]}, {"out": [[1]]}, "'out' has 2 units, but its targets have 1"),
        ({"inn": [[0, 1]]}, {}, "Did you mean 'in'"),
        ({"in": [[0, 1]]}, {"in": [[0, 1]]}, "targets for 'in', which is not OUTPUT"),
        ({}, {"out": [[0, 1]]}, "no inputs for the INPUT group 'in'"),
        ({"in": np.zeros((1, 3, 2))}, {}, "3 events, but the network runs for at most 2 ticks"),
        ({"in": [[0, 1]]}, {"out": [[-1, 1]]}, "'out' has targets from -1 to 1"),
        ({"in": [[0, 1]]}, {"out": [[0, 1]]}, "Group 'noisy' is noisy: give key"),
    ],
)
def test_incompatible_examples_are_rejected(run_function, inputs, targets, message):
    model = Network(
        [INPUT_GROUP, Group("noisy", 1, "IN_DERIV_NOISE"), OUTPUT_GROUP], intervals=2
    ).init(KEY)
    with pytest.raises(ValueError, match=message):
        run_function(model, lj.Examples.from_arrays(inputs, targets))


@pytest.mark.parametrize("run_function", [lj.evaluate, lj.loss])
def test_argument_of_wrong_type_or_shape_is_rejected(run_function):
    network, examples = Network([OUTPUT_GROUP]), lj.Examples.from_arrays(targets={"out": [[0, 1]]})
    with pytest.raises(TypeError, match=r"make one with net.init\(key\)"):
        run_function(network, examples)
    with pytest.raises(TypeError, match="from_arrays"):
        run_function(network.init(KEY), np.zeros((1, 2)))
    with pytest.raises(TypeError, match="one JAX key"):
        run_function(network.init(KEY), examples, key=0)
    with pytest.raises(ValueError, match=r"'bias->out' must be \(1, 2\)"):
        run_function(
            jax.tree.map(lambda x: x[0] if x.ndim == 2 else x, network.init(KEY)), examples
        )


@pytest.mark.parametrize(
    ("per_unit", "remedy"), [(True, "one error a unit"), (False, "one number")]
)
def test_custom_error_with_wrong_shape_is_rejected(per_unit, remedy):
    def misshapen(y, target):
        return y.sum() if per_unit else y

    network = Network([Group("out", 2, "OUTPUT", lj.error_type(misshapen, per_unit=per_unit))])
    examples = lj.Examples.from_arrays(targets={"out": [[0, 1]]})
    with pytest.raises(ValueError, match=f"misshapen gave shape .* return {remedy}"):
        jax.eval_shape(lj.loss, network.init(KEY), examples)


@pytest.mark.parametrize(
    "name",
    [
        *("output_cost_strength", "output_cost_peak", "noise_range", "clamp_strength", "dt_scale"),
        *("test_group_crit", "neighborhood", "init_gain", "adaptive_gain_rate", "num_columns"),
    ],
)
def test_unused_network_setting_warns(name):
    with pytest.warns(UserWarning, match=f"{name} has no effect in this network"):
        Network([INPUT_GROUP, OUTPUT_GROUP], **{name: 1})


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (lambda: Network([Group("g", 2, "SOFT_MAX", gain=2), OUTPUT_GROUP]), "gain .* group 'g'"),
        (lambda: Network([Group("g", 2, "INPUT", learning_rate=1)]), "learning_rate .* group 'g'"),
        (lambda: Network([Group("g", 2, noise="additive_uniform")]), "noise .* group 'g'"),
        (lambda: Network([OUTPUT_GROUP], type="BOLTZMANN", gain=2), "gain has no effect"),
        (
            lambda: Network([OUTPUT_GROUP], type="SRBPTT", backprop_ticks=2),
            "backprop_ticks has no effect",
        ),
        (
            lambda: Network([INPUT_GROUP, OUTPUT_GROUP], [connect("in", "out", strength=0.5)]),
            "FULL projection",
        ),
        (
            lambda: Network([INPUT_GROUP, OUTPUT_GROUP], [connect("out", "in")]),
            "'out->in' has no effect",
        ),
        (lambda: Network([OUTPUT_GROUP]).init(KEY).set(noise_range=1), "noise_range has no effect"),
    ],
)
def test_ineffective_setting_or_projection_warns(build_network, message):
    with pytest.warns(UserWarning, match=message):
        build_network()
