"""Compare `read_examples` with values recorded from LENS or derived from the grammar."""

import base64
import bz2
import gzip
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lensjax as lj
from lensjax.examples.storage import SparseRows
from lensjax.formats.examples import read_examples
from tests.formats.examples.recorded_cases import PUBLISHED_CASES, RECORDED_CASES

GROUP_SIZES = {"inputs": {"color": 3, "shape": 2}, "targets": {"kind": 2, "size": 1}}
NAN = np.nan

ENCODERS_BY_FILE_NAME = {
    "a.ex": lambda case: case["text"].encode(),
    "a.ex.gz": lambda case: gzip.compress(case["text"].encode()),
    "a.bex": lambda case: base64.b64decode(case["binary"]),
    "binary-by-content.ex.bz2": lambda case: bz2.compress(base64.b64decode(case["binary"])),
    "crlf.ex": lambda case: "\r\n".join(case["text"].splitlines()).encode(),
    "cr.ex": lambda case: "\r".join(case["text"].splitlines()).encode(),
    "bom.ex": lambda case: case["text"].encode("utf-8-sig"),
    "latin-1-comment.ex": lambda case: b"# Apr\xe8s \x85 caf\xe9\n" + case["text"].encode(),
    "padded.ex": lambda case: ("\n" + case["text"].replace("\n", "\t\t\n\n")).encode(),
}


@pytest.fixture
def parse_text(tmp_path):
    def write_and_read(text, network=None, **options):
        path = tmp_path / "a.ex"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_examples(path, network, **(GROUP_SIZES if network is None else {}) | options)

    return write_and_read


def concatenate_groups(groups):
    return np.hstack([rows.to_array() for rows in groups.values()])


@pytest.mark.parametrize("file_name", ENCODERS_BY_FILE_NAME)
@pytest.mark.parametrize("case_name", RECORDED_CASES)
def test_recorded_cases_match_lens(tmp_path, case_name, file_name):
    case, path = RECORDED_CASES[case_name], tmp_path / file_name
    path.write_bytes(ENCODERS_BY_FILE_NAME[file_name](case))
    actual = read_examples(str(path), inputs=case["inputs"], targets=case["targets"], procs="keep")
    examples = case["examples"]
    events = [event for example in examples for event in example["events"]]
    assert actual.names == [example["name"] for example in examples]
    assert actual.num_events.tolist() == [len(example["events"]) for example in examples]
    assert_array_equal(actual.frequency, np.float32([example["frequency"] for example in examples]))
    expected_times = [[event["max"], event["min"], event["grace"]] for event in events]
    assert_array_equal(actual.times, expected_times)
    for role in ("inputs", "targets"):
        expected = np.array([event[role] for event in events], np.float32)
        assert_array_equal(concatenate_groups(getattr(actual, role)), expected, strict=True)
    expected_procs = {(None, None): "set a {1; 2}", (0, None): 'set b "x"', (0, 1): "set c 3"}
    assert actual.procs == (expected_procs if case_name == "procs" else {})


@pytest.mark.parametrize("case", PUBLISHED_CASES, ids=lambda case: case["file"])
def test_published_files_match_their_checksums(reference, case):
    options = {key: case[key] for key in ("inputs", "targets", "rename")}
    actual = read_examples(reference / "data" / case["file"], **options)
    expected = case["expected"]
    assert (len(actual), len(actual.times)) == (expected["examples"], expected["events"])
    assert (actual.names[0], actual.names[-1]) == (expected["firstName"], expected["lastName"])
    sums = [actual.frequency.sum(dtype=float), *actual.times.sum(0, dtype=float)]
    keys = ("frequency", "max", "min", "grace")
    assert sums == pytest.approx([expected[key] for key in keys], rel=1e-6)
    for role in ("inputs", "targets"):
        values = concatenate_groups(getattr(actual, role)).ravel()
        assert np.isnan(values).sum() == expected[role]["absent"]
        weighted_sum = np.nansum(values * (1 + np.arange(len(values)) % 97))
        assert weighted_sum == pytest.approx(expected[role]["weighted"], rel=1e-6)


@pytest.mark.parametrize(
    ("text", "expected_inputs"),
    [
        ("2 i: 0 i: 4;", [[1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]),  # The event count.
        ("5\n3 2 i: i: 4;", [[0, 0, 0, 0, 0], [0, 0, 0, 0, 1]]),
        ("I: 1e-1 -.5 +2 3. 1E+1;", [[0.1, -0.5, 2, 3, 10]]),
        ("I: NaN nan -nan - -T:;", [[NAN] * 5]),
        ("I: 1 2\n# 9 9;\n3;", [[1, 2, 3, 0, 0]]),
        ("i: 0 - 1 3-3;", [[1, 1, 0, 1, 0]]),
        ('I: ("shape") 1 {{color}NaN} 0 ( 1\n[shape] ) 2;', [[NAN, 0, 0, 1, 2]]),
        ("I: () 4 {} 4;", [[4, 0, 0, 0, 1]]),
        ("I: (2) 7 8 {5} 1 {color 6} * (0) 9;", [[9, 6, 6, 8, 0]]),
        ("3 [2] i: 2 [0] i: 0;", [[1, 0, 0, 0, 0], [0] * 5, [0, 0, 1, 0, 0]]),
        ("3 [1] i: 1 [0] i: 0 i: 2;", np.eye(3, 5)),
        ("2 [1 0 *] i: 0 [1 defI: 3];", [[1, 0, 0, 0, 0], [1, 3, 3, 3, 3]]),
        ("2 [1 actI: 4] i: 0 [1 actI: 5];", [[0] * 5, [4, 0, 0, 0, 0]]),
    ],
)
def test_grammar_edge_cases(parse_text, text, expected_inputs):
    assert_array_equal(concatenate_groups(parse_text(text).inputs), np.float32(expected_inputs))


def test_b_key_uses_separate_event_counters_for_inputs_and_targets(parse_text):
    actual = parse_text("2 [0 actI: 3] [1 actI: 4] [0] i: 0 b: 2;")
    assert concatenate_groups(actual.inputs).tolist() == [[3, 0, 0, 0, 0], [0, 0, 4, 0, 0]]
    assert concatenate_groups(actual.targets).tolist() == [[0, 0, 4], [0, 0, 0]]


# SHARED_RANGES_TEXT, as LENS saves it in binary.
SHARED_RANGES_BINARY = base64.b64decode(
    "qqqqqgAAAAQAP4AAAAAAAAAAAAAAAAAAAD+AAAAAAAAAP4AAAAAAAAEAAD+AAAAAAAABAAAAAAAAAAEAAAABAAAAAAAA"
    "AAJpbgAAAAACAAAAAAA/gAAAPwAAAG91dAAAAAABAAAAAAA/gAAAAQAAAAEAAAAAAAAAAA=="
)
SHARED_RANGES_TEXT = "B: (in) 1 0.5 (out) 1;"


@pytest.mark.parametrize(
    "data",
    [SHARED_RANGES_TEXT, SHARED_RANGES_BINARY, "b: {in} 0 {in 0.5} 1 {out} *;"],
    ids=["dense", "binary", "sparse"],
)
def test_b_key_gives_a_named_group_only_its_own_role(parse_text, data):
    network = lj.Network([lj.Group("in", 2, "INPUT"), lj.Group("out", 1, "OUTPUT")])
    (example,) = parse_text(data, network)
    assert jax.tree.map(np.ndarray.tolist, example.inputs) == {"in": [[1, 0.5]]}
    assert jax.tree.map(np.ndarray.tolist, example.targets) == {"out": [[1]]}


@pytest.mark.parametrize(
    ("output_types", "copied_field", "message"),
    [
        ("OUTPUT WEAK_CLAMP", "outputs", "inputs for 'out'"),
        ("OUTPUT", "targets", "targets for 'in'"),
    ],
)
def test_b_key_is_rejected_if_the_network_reads_the_other_role(
    parse_text, output_types, copied_field, message
):
    network = lj.Network(
        [
            lj.Group("in", 2, "INPUT"),
            lj.Group("out", 1, output_types),
            lj.Group("copy", 2, "OUT_COPY"),
        ],
        [lj.copy_connect("in", "copy", copied_field)],
    )
    with pytest.raises(lj.FileError, match=message):
        parse_text(SHARED_RANGES_TEXT, network)


def test_default_timing_replaces_header_times_but_not_event_times(parse_text):
    examples = parse_text("max: 4 grace: 1; 3 [0 max: 4] [1 max: - min: 2];")
    actual = examples.with_default_timing(max=6, min=5).times
    assert actual.tolist() == [[4, 5, 1], [6, 2, 1], [6, 5, 1]]


def test_default_timing_matches_lens(parse_text):
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("output", 1, "OUTPUT")],
        [lj.connect("input", "output", weights=[[4.0]])],
        type="CONTINUOUS",
        intervals=6,
        ticks_per_interval=4,
        rand_range=0,
    )
    examples = parse_text("; 2 [0 max: 0.5] I: 1 T: - [1] I: 0 T: 1;", network)
    examples = examples.with_default_timing(max=3, min=3)
    assert_array_equal(examples[0].max_time, [0.5, 3])
    result = lj.evaluate(network.init(jax.random.key(0)), examples)
    # From LENS 2.63, with the set's maxTime and minTime at 3.
    assert int(result.ticks) == 15
    np.testing.assert_allclose(result.error, 1.631063, rtol=2e-5)


def test_absent_event_time_inherits_from_header(parse_text):
    assert parse_text("max: 4; 2 [max: 2] [1 max: -];").times[:, 0].tolist() == [2, 4]


def test_names_preserve_delimited_text(parse_text):
    text = "".join(f"name: {name} ;" for name in ("a;b", r"{x\}y}", '(f [1] "q")', "[]", "é\xa0ß"))
    text += 'name: "two\n# a comment {\nlines";'
    assert parse_text(text).names == ["a;b", r"x\}y", 'f [1] "q"', "", "é\xa0ß", "two\nlines"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac-roman"])
def test_encoding_option_decodes_names(parse_text, encoding):
    assert parse_text("name: café i: 0;".encode(encoding), encoding=encoding).names == ["café"]


def test_rename_swaps_and_skips_groups(parse_text):
    rename = {"shape": "color", "color": "shape", "reset": None, "unused": "kind"}
    actual = parse_text("I: (shape) 1 2 3 (reset 7) 9 {color} 1 {reset} 40;", rename=rename)
    assert concatenate_groups(actual.inputs).tolist() == [[1, 2, 3, 0, 1]]


def test_network_determines_group_order(parse_text):
    sizes = {"b": 1, "a": 2}
    network = SimpleNamespace(input_sizes=sizes, target_sizes={"a": 2}, group_sizes=sizes)
    (example,) = parse_text("I: 1 2 3 T: 4;", network)
    actual_inputs = {name: values.tolist() for name, values in example.inputs.items()}
    assert actual_inputs == {"b": [[1]], "a": [[2, 3]]}
    assert example.targets["a"].tolist() == [[4, 0]]


def test_sparse_rows_match_sequential_range_assignment(parse_text):
    rng, sizes = np.random.default_rng(0), {"a": 600, "b": 900}
    text, expected = "defI: -;", np.full((200, 1500), NAN, np.float32)
    for row in expected:
        text += "I:"
        for range_kind in rng.integers(4, size=6):
            first_unit, value = rng.integers(590, 610), rng.integers(3)
            if range_kind == 0:
                text += f" {{b {value}}} *"
                row[600:] = value
            elif range_kind == 1:
                text += f" ({first_unit}) 5 0 - 7"
                row[first_unit : first_unit + 4] = 5, 0, NAN, 7
            else:
                text += f" {{{value}}} {first_unit}-{first_unit + 5} 3"
                row[first_unit : first_unit + 6] = row[3] = value
        text += ";"
    actual = parse_text(text, inputs=sizes)
    assert all(isinstance(rows, SparseRows) for rows in actual.input_rows)
    assert_array_equal(concatenate_groups(actual.inputs), expected)


def test_later_ranges_overwrite_earlier_ranges_in_large_dense_set(parse_text):
    actual = parse_text("I: {2} 0-398 {3} 1-399 (5) 4;" * 1000, inputs={"a": 400})
    expected = np.float32([2, 3, 3, 3, 3, 4] + [3] * 394)
    assert_array_equal(actual.inputs["a"].to_array(), np.tile(expected, (1000, 1)))
