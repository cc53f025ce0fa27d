import contextlib
import functools
import json
import struct
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj
from lensjax.formats.output_records import encode_binary_record
from tests.conformance.descriptions import build_network

RECORDED_DIRECTORY = Path(__file__).parent / "recorded"
NETWORK_DESCRIPTION = json.loads((RECORDED_DIRECTORY / "weights.json").read_text())
TEXT_DATA, BINARY_DATA = (
    (RECORDED_DIRECTORY / f"outputs.{variant}").read_bytes() for variant in ("txt", "bin")
)
KEY, NAN = jax.random.key(0), np.nan


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("outputs") / "test.out"


@pytest.fixture(scope="module")
def model():
    return lj.read_weights(
        RECORDED_DIRECTORY / "weights-binary.wt", build_network(NETWORK_DESCRIPTION).init(KEY)
    )


@pytest.fixture(scope="module")
def examples(model, path):
    path.write_text(NETWORK_DESCRIPTION["examples"])
    return lj.read_examples(path, model)


def write_and_read_outputs(path, model, examples, **options):
    lj.write_outputs(path, model, examples, binary=True, **options)
    return lj.read_outputs(path, options.get("groups", model))


@pytest.mark.parametrize("variant", ["txt", "bin"])
def test_reads_lens_file(model, variant):
    first, second = lj.read_outputs(RECORDED_DIRECTORY / f"outputs.{variant}", model)
    assert (second.update, second.example, second.events.tolist()) == (3, 1, [-1, 0, 0])
    hidden = [[0.5, 0.5], [0.466646, 0.606852], [0.356588, 0.636813]]
    assert_allclose(first.outputs["hidden"], hidden, atol=1e-6)
    assert_allclose(second.outputs["output"][2], [0.617339, 0.728704, 0.669919], atol=1e-6)
    assert list(first.targets) == ["output"]
    assert_array_equal(first.targets["output"], [[0, 1, NAN]] * 3)


def test_groups_are_keyed_by_index_unless_named():
    path = RECORDED_DIRECTORY / "outputs.txt"
    assert list(lj.read_outputs(path)[0].outputs) == [0, 1]
    assert list(lj.read_outputs(path, ["a", "b"])[0].targets) == ["b"]
    other_network = lj.Network([lj.Group("a", 3, "OUTPUT"), lj.Group("b", 2, "OUTPUT")])
    for groups in ("ab", ["a", "a"], other_network):
        with pytest.raises(lj.FileError, match=r"have \[2, 3\] units, which does not match"):
            lj.read_outputs(path, groups)


def test_text_output_matches_lens(model, examples, path):
    def split_lines(data):
        return [line.split(" ") for line in data.decode().split("\n")]

    lj.write_outputs(path, model, examples)
    for actual_line, expected_line in zip(
        split_lines(path.read_bytes()), split_lines(TEXT_DATA), strict=True
    ):
        for actual, expected in zip(actual_line, expected_line, strict=True):
            assert actual == expected or (
                "." in expected and abs(float(actual) - float(expected)) < 2e-6
            )


@pytest.mark.parametrize("filename", ["a.out", "a.out.gz"])
def test_binary_output_matches_lens(model, examples, tmp_path, filename):
    actual_records = write_and_read_outputs(tmp_path / filename, model, examples)
    expected_records = lj.read_outputs(RECORDED_DIRECTORY / "outputs.bin", model)
    assert_close = functools.partial(assert_allclose, atol=1e-6)
    for actual, expected in zip(actual_records, expected_records, strict=True):
        jax.tree.map(assert_close, vars(actual), vars(expected))


def test_lesioned_unit_has_absent_output_and_target(model, examples, path):
    actual = write_and_read_outputs(path, lj.lesion_units(model, "output", units=[1]), examples)[1]
    for values in (actual.outputs["output"], actual.targets["output"]):
        assert np.isnan(values).tolist() == [[False, True, False]] * 3


@pytest.mark.parametrize(
    ("network_type", "expected_events", "expected_targets"),
    [
        ("CONTINUOUS", [-1, 0, 0, 1, 1, 1, 1], [1, NAN, 1, NAN, NAN, NAN, 0]),
        ("STANDARD", [0, 0, 1, 1, 1, 1], [NAN, 1, NAN, NAN, NAN, 0]),
    ],
)
def test_targets_are_absent_in_grace_periods(path, network_type, expected_events, expected_targets):
    groups = [lj.Group("output", 1, "OUTPUT")]
    network = lj.Network(groups, type=network_type, intervals=4, ticks_per_interval=2)
    examples = lj.Examples.from_arrays(targets={"output": [[[1], [0]], [[1]]]})
    times = [[1, 2], [1]]
    examples = examples.with_timing(max=times, min=times, grace=[[0.5, 1.5], [0]])
    first, second = write_and_read_outputs(path, network.init(KEY), examples)
    assert first.events.tolist() == expected_events
    assert_array_equal(first.targets["output"][:, 0], expected_targets)
    assert second.targets["output"].tolist() == [[1]] * (3 if network_type == "CONTINUOUS" else 2)


def test_boltzmann_targets_are_present_in_grace_periods(path):
    network = lj.Network([lj.Group("output", 1, "OUTPUT")], type="BOLTZMANN", intervals=5)
    examples = lj.Examples.from_arrays(targets={"output": [[1]]})
    (actual,) = write_and_read_outputs(
        path, network.init(KEY), examples.with_timing(max=4, min=2, grace=2)
    )
    assert actual.targets["output"].tolist() == [[1]] * 3


# Both sets exceed a microbatch: carried state limits it to record example, and 10,007 examples of
# 2,000 units have 80 MB of outputs. The count is prime, so the last microbatch is padded.
@pytest.mark.parametrize(("reset_type", "example_count"), [("-RESET_ON_EXAMPLE", 5), ("", 10_007)])
def test_noise_and_carried_state_match_evaluate_across_microbatches(
    path, reset_type, example_count
):
    groups = [lj.Group("wide", 2000), lj.Group("memory", 3, f"LOGISTIC OUT_NOISE {reset_type}")]
    network = lj.Network([lj.Group("input", 1, "INPUT"), *groups], [lj.connect("memory", "memory")])
    model = network.init(KEY)
    examples = lj.Examples.from_arrays({"input": np.ones((example_count, 1))})
    actual = write_and_read_outputs(path, model, examples, groups="memory", key=KEY)
    expected = lj.evaluate(model, examples, record="memory", at="tick", key=KEY).outputs["memory"]
    assert [record.example for record in actual] == list(range(example_count))
    assert_allclose([record.outputs["memory"] for record in actual], expected, atol=1e-6)


def test_device_memory_is_bounded_while_writing(path):
    model = lj.Network([lj.Group("output", 2000, "OUTPUT")]).init(KEY)
    examples = lj.Examples.from_arrays(targets={"output": lj.OneHot(np.arange(2000), 2000)})
    initial_arrays, live_byte_counts = jax.live_arrays(), []

    def measure_and_encode(record):
        if record.example % 500 == 0:
            live_byte_counts.append(sum(array.nbytes for array in jax.live_arrays()))
        return encode_binary_record(record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lensjax.formats.outputs.encode_binary_record", measure_and_encode)
        lj.write_outputs(path, model, examples, binary=True)
    added_bytes = max(live_byte_counts) - sum(array.nbytes for array in initial_arrays)
    assert 0 < added_bytes < path.stat().st_size / 10


def test_unsupported_arguments_are_rejected(model, examples, tmp_path):
    path = tmp_path / "test.out"
    noisy_network = lj.Network(
        [lj.Group("input", 3, "INPUT"), lj.Group("output", 3, "OUTPUT OUT_NOISE")]
    )
    for candidate_model, options, message in [
        (lj.ensemble(build_network(NETWORK_DESCRIPTION), KEY, seeds=2), {}, r"\.member"),
        (model, {"groups": "Hidden"}, "Did you mean 'hidden'"),
        (model, {"groups": []}, "no group to write"),
        (noisy_network.init(KEY), {}, "noisy"),
    ]:
        with pytest.raises(ValueError, match=message):
            lj.write_outputs(path, candidate_model, examples, **options)
    with pytest.raises(TypeError, match="got a Batch"):
        lj.write_outputs(path, model, examples.batch())
    assert not path.exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "line 1: .*truncated"),
        (TEXT_DATA[:-12], "line 51: .*truncated"),
        (BINARY_DATA[:-1], "byte 331: .*truncated"),
        (TEXT_DATA.replace(b"0.466646", b"0,466646", 1), "line 13: .*decimal comma"),
        (TEXT_DATA.replace(b"0.466646\n", b"", 1), "line 11: Expected tick 1 of example 0"),
        (TEXT_DATA.replace(b"3 1", b"3 2", 1), "line 7: Expected 0 or 1"),
        (struct.pack(">6i", 0, 0, 2**31 - 1, 0, 0, 0), "truncated"),
        (struct.pack(">7ib", 0, 0, 1, 2**31 - 1, 0, 0, 2**31 - 1, 1), "truncated"),
        ((RECORDED_DIRECTORY / "weights-text.wt").read_bytes(), "not an output file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected(path, data, message):
    path.write_bytes(data)
    with pytest.raises(lj.FileError, match=rf"test\.out.*{message}"):
        lj.read_outputs(path)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    data=st.sampled_from([TEXT_DATA, BINARY_DATA]),
    offset=st.integers(0, 346),
    replacement=st.binary(max_size=4),
    truncate=st.booleans(),
)
@example(data=TEXT_DATA, offset=0, replacement=b"", truncate=False)  # Reaches the assertion.
def test_corrupt_file_gives_complete_ticks_or_file_error(path, data, offset, replacement, truncate):
    suffix = b"" if truncate else data[offset + len(replacement) :]
    path.write_bytes(data[:offset] + replacement + suffix)
    with contextlib.suppress(lj.FileError):
        for record in lj.read_outputs(path):
            assert all(len(values) == len(record.events) for values in record.outputs.values())


def test_run_is_accepted_in_place_of_its_model(tmp_path):
    network = lj.Network([lj.Group("output", 1, "OUTPUT")])
    run = lj.Run(network.init(jax.random.key(0)))
    examples = lj.Examples.from_arrays(targets={"output": [[1]]})
    lj.write_outputs(tmp_path / "run.out", run, examples, groups=iter(["output"]))
    lj.write_outputs(tmp_path / "model.out", run.model, examples)
    assert (tmp_path / "run.out").read_bytes() == (tmp_path / "model.out").read_bytes()
    for groups in (run, iter(["output"])):
        assert lj.read_outputs(tmp_path / "run.out", groups)[0].targets["output"].tolist() == [[1]]
