"""A round trip through `write_examples` and `read_examples` preserves the example set."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from lensjax import Examples, OneHot
from lensjax.formats.examples import read_examples, write_examples
from lensjax.formats.files import read_file_bytes
from tests.formats.examples.recorded_cases import RECORDED_CASES

parametrize_formats = pytest.mark.parametrize("file_name", ["a.ex", "a.bex"])
deterministic_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("writing")


def write_and_read(path, examples):
    write_examples(path, examples)
    sizes = {"inputs": examples.input_sizes, "targets": examples.target_sizes}
    return read_examples(path, **sizes, procs="keep")


def assert_round_trip(path, examples):
    actual = write_and_read(path, examples)
    assert (actual.names, actual.procs) == (examples.names, examples.procs)
    for field in ("num_events", "frequency", "times", "has_explicit_time"):
        assert_array_equal(getattr(actual, field), getattr(examples, field), strict=True)
    actual_rows = actual.input_rows + actual.target_rows
    expected_rows = examples.input_rows + examples.target_rows
    for actual_group, expected_group in zip(actual_rows, expected_rows, strict=True):
        assert_array_equal(actual_group.to_array(), expected_group.to_array(), strict=True)


def build_named_set(example_name, group="a"):
    return Examples.from_arrays(inputs={group: [[1, 2]]}, names=[example_name])


@st.composite
def draw_example_set(draw):
    event_counts = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    pattern_values = st.floats(width=32, allow_infinity=False)
    nonnegative_values = st.just(1.0) | st.floats(0, width=32, allow_infinity=False)

    def draw_arrays(elements, *shape):
        """Draw an `[event, *shape]` array for each example."""
        fill = st.sampled_from([0.0, np.nan]) if shape else None
        return [
            draw(arrays("f4", (event_count, *shape), elements=elements, fill=fill))
            for event_count in event_counts
        ]

    names_by_role = draw(st.sampled_from([("ab", "bc"), ("a", ""), ("", "b")]))
    sizes = {"a": 3, "b": 600, "c": 1}
    inputs, targets = (
        {group: draw_arrays(pattern_values, sizes[group]) for group in group_names}
        for group_names in names_by_role
    )
    frequencies = [draw(nonnegative_values) for _ in event_counts]
    return Examples.from_arrays(inputs, targets, frequency=frequencies).with_timing(
        max=draw_arrays(nonnegative_values),
        min=draw(nonnegative_values),
        grace=draw_arrays(nonnegative_values),
    )


@parametrize_formats
@deterministic_settings
@given(draw_example_set())
def test_round_trip_preserves_arbitrary_values(output_directory, file_name, examples):
    assert_round_trip(output_directory / file_name, examples)


@parametrize_formats
def test_round_trip_of_dense_values_is_bit_exact(output_directory, file_name):
    values = np.random.default_rng(0).integers(2**32, size=(100, 200), dtype=np.uint32).view("f4")
    values[~np.isfinite(values)] = 0
    values[0, :4] = 0.0, -0.0, np.finfo("f4").max, np.finfo("f4").smallest_subnormal
    values.view("u4")[1, 0] = 0x15AE43FD  # Double rounding changes its shortest literal.
    actual = write_and_read(
        output_directory / file_name, Examples.from_arrays(inputs={"a": values})
    )
    assert actual.inputs["a"].to_array().tobytes() == values.tobytes()


@parametrize_formats
@pytest.mark.parametrize("case", RECORDED_CASES.values(), ids=list(RECORDED_CASES))
def test_round_trip_preserves_recorded_cases_and_procs(output_directory, file_name, case):
    (output_directory / "recorded.ex").write_text(case["text"])
    sizes = {"inputs": case["inputs"], "targets": case["targets"]}
    examples = read_examples(output_directory / "recorded.ex", **sizes, procs="keep")
    assert_round_trip(output_directory / file_name, examples)
    assert_round_trip(output_directory / file_name, examples[::-1] + examples)


@parametrize_formats
@pytest.mark.parametrize(
    "text",
    [
        "7",
        "NaN",
        "-",
        "0,5",
        "I:",
        "a;b",
        "#1",
        "é語",
        "a\\",
        "\\{",
        'f("x")',
        " a\tb\n",
        "\ufeffa",
    ],
)
def test_round_trip_preserves_special_characters_in_names(output_directory, file_name, text):
    assert_round_trip(output_directory / file_name, build_named_set(text, group=text))


@deterministic_settings
@given(st.text('{}()[]"\\#;\n\r a1', min_size=1, max_size=5))
def test_name_round_trips_as_binary_and_as_text_unless_rejected(output_directory, text):
    assert_round_trip(output_directory / "a.bex", build_named_set(text, group=text))
    try:
        write_examples(output_directory / "a.ex", build_named_set(text, group=text))
    except ValueError as error:
        assert "binary=True" in str(error) and set(text) & set('{}()[]"\\#\r')
    else:
        assert_round_trip(output_directory / "a.ex", build_named_set(text, group=text))


@parametrize_formats
@pytest.mark.parametrize(
    "examples",
    [build_named_set("a\0b"), build_named_set("a", group="")],
    ids=["null_character", "empty_group_name"],
)
def test_rejected_set_creates_no_file(tmp_path, file_name, examples):
    with pytest.raises(ValueError, match=r"cannot represent|must have a name"):
        write_examples(tmp_path / file_name, examples)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file_name", "binary", "expected_binary"),
    [
        ("a.ex.bz2", None, False),
        ("a.trn.bex.gz", None, True),
        ("x.bex/a.ex", None, False),
        ("a.ex", True, True),
        ("a.bex", False, False),
    ],
)
def test_suffix_selects_format_unless_binary_is_specified(
    tmp_path, file_name, binary, expected_binary
):
    write_examples(str(tmp_path / file_name), build_named_set("cat"), binary=binary)
    assert read_file_bytes(tmp_path / file_name).startswith(b"\xaa" * 4) == expected_binary


def test_text_format_omits_default_values_and_unneeded_quoting(tmp_path):
    examples = Examples.from_arrays(
        inputs={"in": [[[0.1, np.nan], [1, 0]]]},
        targets={"word": OneHot([[-1, 7]], 1000)},
        names=["a cat"],
        frequency=2,
    )
    write_examples(tmp_path / "a.ex", examples.with_timing(max=[[1, 2.5]]))
    assert (tmp_path / "a.ex").read_text().splitlines() == [
        "max: 1 min: 0 grace: 0 defI: - defT: -;",
        "name: {a cat} freq: 2 2",
        "[0 max: 1]",
        "I: (in) 0.1 -",
        "T:",
        "[1 max: 2.5]",
        "I: (in) 1 0",
        "T: {word 0} * {word} 7;",
    ]


@parametrize_formats
def test_round_trip_distinguishes_default_times_from_own_times(output_directory, file_name):
    examples = build_named_set("a")
    mixed = (examples.with_timing(max=3) + examples).with_default_timing(max=3, grace=0.5)
    actual = write_and_read(output_directory / file_name, mixed)
    assert actual.times.tolist() == [[3, 0, 0.5]] * 2
    assert actual.with_default_timing(max=5, grace=1).times.tolist() == [[3, 0, 1], [5, 0, 1]]


@parametrize_formats
def test_round_trip_preserves_times_of_sets_with_different_defaults(output_directory, file_name):
    examples = build_named_set("a")
    joined = examples.with_default_timing(max=2) + examples.with_default_timing(max=3, min=1)
    actual = write_and_read(output_directory / file_name, joined)
    assert actual.times.tolist() == [[2, 0, 0], [3, 1, 0]]


@parametrize_formats
def test_groups_missing_from_set_are_read_as_absent(output_directory, file_name):
    examples = Examples.from_arrays(inputs={"a": [[[1], [2]]]}).with_timing(max=[[1, 2]])
    write_examples(output_directory / file_name, examples)
    (actual,) = read_examples(
        output_directory / file_name, inputs={"a": 1, "b": 1}, targets={"c": 1}
    )
    assert actual.inputs["a"].tolist() == [[1], [2]]
    assert np.isnan([actual.inputs["b"], actual.targets["c"]]).all()


@parametrize_formats
def test_round_trip_of_wide_one_hot_set_allocates_no_dense_array(tmp_path, file_name):
    words = OneHot(np.random.default_rng(0).integers(-1, 10_000, (1000, 5)), 10_000)
    words.units[:, -1] = -1
    examples = Examples.from_arrays(inputs={"word": words}, targets={"next": words})
    tracemalloc.start()
    try:
        actual = write_and_read(tmp_path / file_name, examples)
        assert tracemalloc.get_traced_memory()[1] < 20e6  # One dense group would take 200 MB.
    finally:
        tracemalloc.stop()
    assert actual.fingerprint == examples.fingerprint
