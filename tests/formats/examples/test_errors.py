"""An invalid file raises `FileError` with the location and the cause, and uses bounded memory."""

import gzip
import struct
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensjax.formats.examples import read_examples
from lensjax.formats.files import FileError
from tests.formats.examples.recorded_cases import BINARY_FILES, TEXT_FILES

# The recorded files use these group names.
INPUT_SIZES, TARGET_SIZES = {"colour": 3, "shape": 2}, {"kind": 2, "size": 1}
NETWORK = SimpleNamespace(
    input_sizes=INPUT_SIZES,
    target_sizes=TARGET_SIZES,
    group_sizes=INPUT_SIZES | TARGET_SIZES | {"hidden": 4},
)
DOCUMENTED_MAX_LIST_LENGTH = 1_000_000  # From docs/files.md.
LIST_LENGTH_MESSAGE = "A range or list exceeds the maximum of 1,000,000 numbers"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("errors") / "a.ex"


def parse_bytes(path, data, **options):
    path.write_bytes(data)
    return read_examples(path, NETWORK, **options)


def get_error_message(path, data, **options):
    with pytest.raises(FileError) as error_info:
        parse_bytes(path, data, **options)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("invalid_text", "expected_message"),
    [
        ("i: 5;", "Unit 5 is out of range"),
        ("t: {size} 0-1;", "Unit 1 is out of range: the unit count of group 'size' is 1"),
        ("I: (5) 1;", "Unit 5 is out of range"),
        ("i: 3-1;", "span 3-1 is in descending order"),
        ("i: -1;", "got '-1'"),
        ("i: 1.5;", "got '.5'"),
        ("i: 1 *;", "got '*'"),
        ("i: " + "9" * 5000 + ";", "got '999"),
        ("2 [2] i: 0;", "Event 2 is out of range"),
        ("i: 0 i: 1;", "inputs for event 1, which is out of range"),
        ("2 [0] t: 0 [*] b: 1;", "Event 0 is assigned targets twice"),
        ("0;", "at least 1 event"),
        ("2000000000;", "more than 1,000,"),
        ("1" + "0" * 17 + "1;", "an event count of at most 18 digits, got '1000"),
        ("1" * 5000 + ";", "an event count of at most 18 digits"),
        ("I: 1 2 3 4 5 6;", "Too many values: 6"),
        ("I: (shape 1) 1 2;", "Too many values: 2, starting at unit 1"),
        ("I: 1-3;", "got '1-3'"),
        ("I: 1.2.3;", "got '1.2.3'"),
        ("i: 0\n\n# end\n", "Is a ';' missing"),
        ("i: 0 name: next i: 1;", "Is a ';' missing"),
        ("name: {open i: 0;\ni: 1;", "unclosed"),
        ("name: " + "{" * 1001 + "}" * 1001 + ";", "unclosed"),
        ("name: {a)};", "are unbalanced"),
        ("I: (shape 1 1 T: 1;", "unclosed '('"),
        ("I: {shape", "unclosed '{'"),
        ("I: (0.5) 1;", "got '0.5)'"),
        ("2 [0 i: 1;", "unclosed event list"),
        ("Freq: 2 i: 0;", "Unknown key 'Freq:'. Did you mean 'freq:'?"),
        ("I: 1 extra: 2;", "Unknown key 'extra:'"),
        ("max: 2 i: 0;", "A setting must be at the start of the file"),
        ("[max:] i: 0;", "a number after 'max:'"),
        ("[max: -2];", "`max` must be a nonnegative number of intervals, got -2"),
        ("I: 0,5 1;", "decimal comma"),
        ("freq: 0,5;", "decimal comma"),
        ("i: {0,5} 1;", "decimal comma"),
        ("freq: -1;", "`freq` must be a nonnegative number, got -1"),
        ("freq: - ;", "`freq` must be a nonnegative number, got nan"),
        *[
            (text.format(value), "infinite")
            for text in ("I: 0 {};", "[defT: {}];")
            for value in ("inf", "-Infinity", "1e39", "-1e999")
        ],
        ("i: {1e39} 0;", "infinite"),
        ("freq: 1e39;", "infinite"),
        ("I: 1 # why\n;", "A comment must be on a separate line"),
        ("I: 1\xa02;", "U+00A0"),
        ("I: \u22121;", "U+2212"),
        ("proc: {exit};", 'procs="keep"'),
        ("[proc: {exit}];", 'procs="keep"'),
        ("I: (Shape) 1;", "Did you mean 'shape'? Pass rename={'Shape': <group>}"),
        ("I: (hidden) 1;", "'hidden', which is not an INPUT group"),
        ("t: {shape} 1;", "'shape', which is not an OUTPUT group"),
        ("2 b: {kind} 1 i: {kind} 1;", "'kind', which is not an INPUT group"),
        ("B: (hidden) 1;", "'hidden', which is not an INPUT group"),
        ("b: {shape} 2;", "Unit 2 is out of range"),
    ],
    ids=lambda text: text[:24],
)
def test_error_names_file_line_example_and_cause(path, invalid_text, expected_message):
    message = get_error_message(path, f"# one\r\ni: 0;\r\n#three\r\n\r\n{invalid_text}".encode())
    assert message.startswith(f"{path}, line 5, example 1: ")
    assert expected_message in message


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (b"name: black cat I: 1;", "name: {two words}"),
        (b"name:,cat,I:,1,;", "name: {two words}"),
        (b"name: cat\0 I: 1;", "U+0000"),
    ],
)
def test_invalid_unquoted_name_error_has_hint(path, text, expected_message):
    assert expected_message in get_error_message(path, text)


def test_error_reports_line_within_multiline_example(path):
    text = b"name: cat\nI: (colour) 1\n# note\n(shape)\n%s\nT: 1;"
    assert "line 4, example 0 ('cat'): Too many" in get_error_message(path, text % b"1 2 3")
    assert "line 5, example 0 ('cat'): Expected a number" in get_error_message(path, text % b"1..")


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"", "is empty"),
        (b" \n# nothing\n", "no examples"),
        (b"max: 2;", "no examples"),
        (
            b"max: -; i: 0;",
            "line 1, header: `max` must be a nonnegative number of intervals, got nan",
        ),
        (b"proc: {exit}; i: 0;", "line 1, header: The file contains a proc"),
        (BINARY_FILES["procs"], "header: The file contains a proc"),
        (BINARY_FILES["dense"] * 2, "trailing data after the last example"),
        ("name: café;".encode("cp1252"), "encoding="),
        ("i: 0;".encode("utf-16"), "encoding="),
        (BINARY_FILES["names"].replace(b"plain", b"caf\xe9"), "example 0: This is not utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_level_errors_name_their_cause(path, data, expected_message):
    assert expected_message in get_error_message(path, data)


def build_binary_file(
    *,
    frequency=1.0,
    event_count=1,
    event=0,
    first_unit=0,
    value_count=1,
    value=0.5,
    example_count=1,
):
    """Return a file with one example, which has one dense input range and no targets."""
    header = struct.pack(">Iix7fi", 0xAAAAAAAA, 4, 1, 0, 0, 0, 1, 0, 1, example_count)
    example_header = struct.pack(">xxfii", frequency, event_count, 0)
    patterns = struct.pack(">4ixi?if?i", 1, 1, event, 1, value_count, 0, first_unit, value, 0, 0)
    return header + example_header + patterns


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"frequency": -1}, "`freq` must be a nonnegative number, got -1"),
        ({"event_count": -1}, "at least 1 event"),
        ({"event_count": 2**31 - 1}, "more than 1,000,"),
        ({"event": 1}, "Event 1 is out of range"),
        ({"event": -1}, "has no start"),
        ({"first_unit": -1}, "Unit -1 is out of range"),
        ({"first_unit": 5}, "Unit 5 is out of range"),
        ({"value": float("-inf")}, "infinite"),
        ({"value_count": 2**31 - 1}, "truncated"),
        ({"value_count": -1}, "truncated"),
        ({"example_count": 2**31 - 1}, "truncated"),
    ],
)
def test_invalid_binary_fields_are_rejected(path, overrides, expected_message):
    assert parse_bytes(path, build_binary_file())[0].inputs["colour"].tolist() == [[0.5, 0, 0]]
    assert expected_message in get_error_message(path, build_binary_file(**overrides))


@pytest.mark.parametrize(
    "text",
    [
        "2000000000;",
        "900000;" * 100,
        "50000" + "[*]" * 1000 + ";",
        "50000 [*] i:" + " 0" * 1000 + ";",
        "50000 [*] i: 0-99998;",
        "1500 [*] i: 0-12600;",
    ],
    ids=lambda text: text[:16],
)
def test_small_file_cannot_cause_large_allocation(path, text):
    path.write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="the maximum for its size"):
            read_examples(path, inputs={"wide": 100_000})
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("prefix", "element", "repeat_count", "expected_message"),
    [
        (b"", b"1000;", 200_000, r"more than 1,\d+,\d+ events"),
        (b"1000", b"[*]", 200_000, "ranges, spans and listed events"),
        (b"I:", b" 0", DOCUMENTED_MAX_LIST_LENGTH + 1, LIST_LENGTH_MESSAGE),
        (b"i:", b" 0", DOCUMENTED_MAX_LIST_LENGTH + 1, LIST_LENGTH_MESSAGE),
        (b"[", b"*", DOCUMENTED_MAX_LIST_LENGTH + 1, LIST_LENGTH_MESSAGE),
    ],
    ids=["events", "lists", "values", "units", "wildcards"],
)
def test_compression_does_not_increase_limits(
    tmp_path, prefix, element, repeat_count, expected_message
):
    path = tmp_path / "a.ex.gz"
    path.write_bytes(gzip.compress(prefix + element * repeat_count))
    with pytest.raises(FileError, match=expected_message):
        read_examples(path, NETWORK)


def test_range_of_maximum_length_is_accepted(path):
    path.write_text("I:" + " 1" * DOCUMENTED_MAX_LIST_LENGTH + ";")
    (example,) = read_examples(path, inputs={"wide": DOCUMENTED_MAX_LIST_LENGTH})
    assert (example.inputs["wide"] == 1).all()


@pytest.mark.parametrize("case_name", ["named_groups", "event_lists", "event_settings", "procs"])
def test_truncated_file_is_rejected_unless_it_ends_after_an_example(path, case_name):
    binary_data, text_data = BINARY_FILES[case_name], TEXT_FILES[case_name]
    for length in range(len(binary_data)):
        get_error_message(path, binary_data[:length], procs="keep")
    accepted_example_counts = set()
    for length in range(len(text_data)):
        try:
            examples = parse_bytes(path, text_data[:length], procs="keep")
        except FileError:
            continue
        assert text_data[:length].rstrip().endswith(b";")
        accepted_example_counts.add(len(examples))
    # Each example is followed by a newline, so it is the last example of some proper prefix.
    example_count = len(parse_bytes(path, text_data, procs="keep"))
    assert accepted_example_counts == set(range(1, example_count + 1))


FRAGMENTS = st.binary(max_size=4) | st.sampled_from(
    [*(bytes([byte]) for byte in b'{}()[]";*-.,#\n\\0 9e\xff\x7f'), b"i:", b"B:", b"max:", b"nan"]
)


def test_mutated_file_returns_valid_set_or_raises_file_error(path):
    accepted_counts, rejected_counts = Counter(), Counter()

    @settings(max_examples=2000, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from([*TEXT_FILES.values(), *BINARY_FILES.values()]),
        st.lists(st.tuples(st.integers(0, 400), st.booleans(), FRAGMENTS), min_size=1, max_size=3),
    )
    def check_mutated_file(original_data, mutations):
        file_format = "text" if original_data in TEXT_FILES.values() else "binary"
        data = original_data
        for offset, should_overwrite, fragment in mutations:
            start = offset % len(data)
            end = start + len(fragment) if should_overwrite else start
            data = data[:start] + fragment + data[end:]
        try:
            examples = parse_bytes(path, data, procs="keep")
        except FileError:
            rejected_counts[file_format] += 1
            return
        assert examples.input_sizes == INPUT_SIZES
        assert (examples.frequency >= 0).all() and (examples.times >= 0).all()
        if data != original_data:
            accepted_counts[file_format] += 1

    check_mutated_file()
    for file_format in ("text", "binary"):
        assert accepted_counts[file_format] >= 10
        assert rejected_counts[file_format] >= 10


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({}, ValueError, "does not store group sizes"),
        ({"network": NETWORK, "inputs": INPUT_SIZES}, TypeError, "either `network`, or `inputs`"),
        ({"network": INPUT_SIZES}, TypeError, "`network` must be a network, got dict"),
        ({"inputs": 5}, TypeError, "`inputs` must map group names to sizes.*got 5"),
        ({"inputs": {"a": 0}}, ValueError, r"`inputs\['a'\]` must be .* at least 1, got 0"),
        ({"inputs": INPUT_SIZES, "procs": "run"}, ValueError, "`procs`.*'run'.*reject, keep"),
        ({"inputs": INPUT_SIZES, "rename": {"a": "Shape"}}, ValueError, "Did you mean 'shape'"),
    ],
)
def test_invalid_arguments_are_rejected(path, options, error_type, expected_message):
    path.write_text("i: 0;")
    with pytest.raises(error_type, match=expected_message):
        read_examples(path, **options)


def test_explicit_reject_policy_rejects_procs(path):
    assert "contains a proc" in get_error_message(path, TEXT_FILES["procs"], procs="reject")
