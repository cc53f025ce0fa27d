import json
import struct
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lensjax as lj
from tests.conformance.descriptions import build_network

RECORDED_DIRECTORY = Path(__file__).parent / "recorded"
NETWORK_DESCRIPTION = json.loads((RECORDED_DIRECTORY / "weights.json").read_text())
FROZEN_KEYS = ("input->output", "bias->output")
BINARY_DATA = (RECORDED_DIRECTORY / "weights-binary.wt").read_bytes()
TEXT_DATA = (RECORDED_DIRECTORY / "weights-text.wt").read_bytes()
DELTAS_DATA = (RECORDED_DIRECTORY / "weights-with-deltas.wt").read_bytes()


@pytest.fixture(scope="module")
def model():
    return build_network(NETWORK_DESCRIPTION).init(jax.random.key(0))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "model.wt"


def assert_weights_match_lens(model, excluded_keys=()):
    assert model.weights.keys() == NETWORK_DESCRIPTION["weights"].keys()
    for key in model.weights.keys() - set(excluded_keys):
        expected = np.nan_to_num(np.array(NETWORK_DESCRIPTION["weights"][key], float))
        np.testing.assert_allclose(model.weights[key], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("variant", ["binary", "text", "with-deltas"])
def test_reads_lens_file(model, variant):
    loaded = lj.read_weights(RECORDED_DIRECTORY / f"weights-{variant}.wt", model)
    assert_weights_match_lens(loaded)
    assert loaded.total_updates == 3


def test_file_without_frozen_links_preserves_them(model):
    loaded = lj.read_weights(RECORDED_DIRECTORY / "weights-unfrozen.wt", model)
    assert_weights_match_lens(loaded, excluded_keys=FROZEN_KEYS)
    for key in FROZEN_KEYS:
        np.testing.assert_array_equal(loaded.weights[key], model.weights[key])


@pytest.mark.parametrize(
    ("variant", "options"),
    [("binary", {}), ("unfrozen", {"frozen": False}), ("with-deltas", {"values": 2})],
)
def test_binary_output_matches_lens(model, path, variant, options):
    run = lj.read_weights(RECORDED_DIRECTORY / "weights-with-deltas.wt", lj.Run(model))
    lj.write_weights(path, run, **options)
    assert path.read_bytes() == (RECORDED_DIRECTORY / f"weights-{variant}.wt").read_bytes()


def test_text_output_matches_lens(model, path):
    lj.write_weights(
        path, lj.read_weights(RECORDED_DIRECTORY / "weights-binary.wt", model), binary=False
    )
    actual, expected = path.read_text().splitlines(), TEXT_DATA.decode().splitlines()
    assert actual[:4] == expected[:4]
    assert [f"{float(line):g}" for line in actual[4:]] == expected[4:]


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">3i", 0x55555555, 30, 4) + BINARY_DATA[16:],
        struct.pack(">3i", 0x55555555, 30, 8) + DELTAS_DATA[16:],
        b"30\n" + TEXT_DATA.split(b"\n", 4)[4],
        b"-2 30\n" + TEXT_DATA.split(b"\n", 4)[4].replace(b"\n", b" 0.5\n"),
    ],
    ids=["binary", "binary with changes", "text", "text with changes"],
)
def test_legacy_file_preserves_the_update_count(model, path, data):
    path.write_bytes(data)
    loaded = lj.read_weights(path, model.replace(total_updates=np.int32(7)))
    assert_weights_match_lens(loaded)
    assert loaded.total_updates == 7


def test_reads_text_with_byte_order_mark_crlf_and_comment(model, path):
    path.write_bytes("\ufeff# Après 3\n".encode() + TEXT_DATA.replace(b"\n", b"\r\n"))
    assert_weights_match_lens(lj.read_weights(path, model))


@pytest.fixture(scope="module")
def training_case():
    groups = [lj.Group("input", 4, "INPUT"), lj.Group("output", 4, "OUTPUT")]
    sparse_projection = lj.connect("input", "output", mask=np.tri(4))
    network = lj.Network(groups, [sparse_projection, lj.connect("input", "output")])
    examples = lj.Examples.from_arrays({"input": np.eye(4)}, {"output": np.eye(4)[::-1]})
    run = lj.train(network.init(jax.random.key(0)), examples, lj.delta_bar_delta(), updates=5)
    return network.init(jax.random.key(1)), examples, run


@pytest.mark.parametrize(("filename", "binary"), [("a.wt.gz", True), ("a.wt.bz2", False)])
def test_training_resumes_exactly_from_three_values_per_link(
    training_case, tmp_path, filename, binary
):
    untrained_model, examples, run = training_case
    lj.write_weights(tmp_path / filename, run, values=3, binary=binary)
    loaded = lj.read_weights(str(tmp_path / filename), lj.Run(untrained_model))
    actual, expected = (
        lj.train(initial_run, examples, lj.delta_bar_delta(), updates=3)
        for initial_run in (loaded, run)
    )
    jax.tree.map(np.testing.assert_array_equal, actual.model.params, expected.model.params)
    assert actual.model.total_updates == 8


def test_optimizer_state_absent_from_the_file_is_preserved(training_case, path):
    untrained_model, _, run = training_case
    lj.write_weights(path, lj.Run(untrained_model), values=2)
    state = lj.read_weights(path, run).opt_state
    jax.tree.map(np.testing.assert_array_equal, state.link_rates, run.opt_state.link_rates)
    assert not any(np.any(step) for step in state.last_step.values())


def test_link_count_mismatch_reports_all_counts(model, path):
    lj.write_weights(path, lj.lesion_links(model, "input->hidden", links=[(0, 1)]))
    with pytest.raises(lj.FileError, match=r"has 29 links, but the model has 30, of which 24 are"):
        lj.read_weights(path, model)


def test_file_that_may_list_only_frozen_links_requires_frozen_option(path):
    network = lj.Network(
        [
            lj.Group("input", 2, "INPUT"),
            lj.Group("hidden", 1, "-BIASED"),
            lj.Group("output", 2, "OUTPUT -BIASED"),
        ],
        [lj.connect("input", "hidden", frozen=True), lj.connect("hidden", "output")],
    )
    model = network.init(jax.random.key(0))
    path.write_text("1431655766\n2\n1\n0\n1\n2\n")
    for model_or_run in (model, lj.Run(model)):
        with pytest.raises(lj.FileError, match=r"model has 4, .* -onlyFrozen .*`frozen=False`"):
            lj.read_weights(path, model_or_run)
    with pytest.raises(lj.FileError, match="`frozen=True`"):
        lj.read_weights(path, model, frozen=True)
    loaded = lj.read_weights(path, model, frozen=False)
    assert loaded.weights["hidden->output"].tolist() == [[1, 2]]
    np.testing.assert_array_equal(loaded.weights["input->hidden"], model.weights["input->hidden"])


def build_square_network(**projection_options):
    groups = [lj.Group("input", 4, "INPUT"), lj.Group("output", 4, "OUTPUT")]
    return lj.Network(groups, [lj.connect("input", "output", **projection_options)])


@pytest.mark.parametrize("pattern", ["RANDOM", "FIXED_IN", "FIXED_OUT", "FAIR"])
def test_random_wiring_requires_assume_same_wiring(path, pattern):
    model = build_square_network(pattern=pattern, strength=0.5).init(jax.random.key(0))
    saved = model.replace(weights={key: 2 * matrix for key, matrix in model.weights.items()})
    lj.write_weights(path, saved)
    for model_or_run in (model, lj.Run(model)):
        with pytest.raises(ValueError, match=f"'input->output' is {pattern}.*assume_same_wiring"):
            lj.read_weights(path, model_or_run)
    loaded = lj.read_weights(path, model, assume_same_wiring=True)
    jax.tree.map(np.testing.assert_array_equal, loaded.weights, saved.weights)


@pytest.mark.parametrize(
    "options",
    [
        {"pattern": "FAN", "strength": 0.5},
        {"pattern": "FIXED_IN", "strength": 1},
        {"pattern": "FIXED_IN", "strength": 0.5, "frozen": True},
    ],
    ids=["deterministic", "complete", "not in the file"],
)
def test_wiring_that_cannot_differ_requires_no_option(path, options):
    saved, other = map(build_square_network(**options).init, map(jax.random.key, (0, 1)))
    lj.write_weights(path, saved, frozen=False)
    actual = lj.read_weights(path, other).weights["bias->output"]
    np.testing.assert_array_equal(actual, saved.weights["bias->output"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\n# nothing\n", "ends before a weight file's header"),
        (BINARY_DATA[:-4], "30 links with 30 values in total, but contains 29"),
        (BINARY_DATA[:-1], "truncated"),
        (BINARY_DATA[:8], "truncated"),
        (BINARY_DATA + BINARY_DATA, "but contains 64"),
        (TEXT_DATA + b"1\n", "but contains 31"),
        (struct.pack(">4i", 0x55555556, 2**31 - 1, 3, 0), "but contains 0"),
        (struct.pack(">4i", 0x55555556, 0, 4, 0), "4 values per link"),
        (struct.pack(">3i", 0x55555555, 0, 6), "1.5 values per link"),
        (TEXT_DATA.replace(b"0.382921", b"0,382921"), "line 5: .*'0,382921'.*decimal comma"),
        (TEXT_DATA.replace(b"-0.546328", b"-"), "link 1: The weight is nan"),
        (TEXT_DATA.replace(b"0.382921", b"1e39"), "link 0: The weight is inf"),
        (TEXT_DATA.replace(b"\n30\n", b"\n30.5\n"), "line 2: Expected the number of links"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected(model, path, data, message):
    path.write_bytes(data)
    with pytest.raises(lj.FileError, match=rf"model\.wt.*{message}"):
        lj.read_weights(path, model)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    data=st.sampled_from([TEXT_DATA, DELTAS_DATA]),
    offset=st.integers(0, 280),
    replacement=st.binary(max_size=4),
    truncate=st.booleans(),
)
@example(data=TEXT_DATA, offset=0, replacement=b"", truncate=False)  # Reaches the assertion.
def test_corrupt_file_gives_finite_weights_or_file_error(
    model, path, data, offset, replacement, truncate
):
    suffix = b"" if truncate else data[offset + len(replacement) :]
    path.write_bytes(data[:offset] + replacement + suffix)
    try:
        run = lj.read_weights(path, lj.Run(model))
    except lj.FileError:
        return
    assert all(np.isfinite(matrix).all() for matrix in run.model.weights.values())


def test_unsupported_arguments_are_rejected(model, tmp_path):
    network, path = build_network(NETWORK_DESCRIPTION), tmp_path / "model.wt"
    adam_run = lj.Run(model, opt_state=optax.adam(0.1).init(model.weights))
    nan_model = model.replace(weights={"bias->hidden": np.array([[np.nan, 0]], np.float32)})
    ensemble = lj.ensemble(network, jax.random.key(0), seeds=2)
    for model_or_run, values, error_type, message in [
        (ensemble, 1, ValueError, r"ensemble of 2.*\.member"),
        (network, 1, TypeError, r"\binit\(key\)"),
        (model, 2, ValueError, "must be a run"),
        (adam_run, 2, ValueError, "must be a run"),
        (lj.Run(model), 4, ValueError, "1, 2 or 3, got 4"),
        (nan_model, 1, ValueError, "NaN"),
    ]:
        with pytest.raises(error_type, match=message):
            lj.write_weights(path, model_or_run, values=values)
    assert not path.exists()
    with pytest.raises(ValueError, match=r"lj\.Run\(run\.model\)"):
        lj.read_weights(RECORDED_DIRECTORY / "weights-with-deltas.wt", adam_run)
