"""The encoders of example files. Every range names its group, so the group order is irrelevant."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lensjax.examples.example_set import DEFAULT_TIMES, TIME_NAMES, Examples
from lensjax.examples.storage import DenseRows, Rows
from lensjax.formats.examples.scanner import NUMBER, WORD, Scanner
from lensjax.formats.examples.schema import (
    BOOL,
    DEFAULT_SETTINGS,
    EXAMPLE_HEADER,
    FLOAT32,
    INT32,
    MAGIC_NUMBER,
    RANGE_HEADER,
    SETTING_VALUES,
    ParseError,
)

_EVENTS_PER_CHUNK = 4096  # Limits the memory used by the conversion to Python lists.
# LENS's default of 0 would assign inputs and targets to groups that are not in the set.
_ABSENT_DEFAULTS = frozendict(defI=math.nan, defT=math.nan)


class _DenseRange(NamedTuple):
    group: str
    values: np.ndarray


class _SparseRange(NamedTuple):
    group: str
    value: float
    units: list[int] | None  # None selects all units.


type _Range = _DenseRange | _SparseRange


class _EventRecord(NamedTuple):
    event_index: int
    times: list[float] | None  # NaN selects the header's time, and None selects all three.
    proc: str
    inputs: list[_Range]
    targets: list[_Range]


class _ExampleRecord(NamedTuple):
    name: str
    frequency: float
    proc: str
    events: list[_EventRecord]


def encode_text(examples: Examples) -> Iterator[bytes]:
    """Yield the header of a text file, and then each example, in UTF-8."""
    header = _format_settings(_get_header_times(examples), examples.procs.get((None, None), ""))
    yield f"{header} {' '.join(f'{name}: -' for name in _ABSENT_DEFAULTS)};\n".encode()
    for name, frequency, proc, events in _iterate_examples(examples):
        fields = [f"name: {_format_string(name)}"] if name else []
        fields += [f"freq: {_format_float(frequency)}"] if frequency != 1 else []
        fields += [f"proc: {_format_string(proc)}"] if proc else []
        lines = [" ".join([*fields, str(len(events))])]
        for event in events:
            if event.times or event.proc:
                lines.append(f"[{event.event_index} {_format_settings(event.times, event.proc)}]")
            # A key without ranges still advances the reader to the next event.
            for key, ranges in (("I:", event.inputs), ("T:", event.targets)):
                lines.append(" ".join([key, *map(_format_range, ranges)]))
        yield ("\n".join(lines) + ";\n").encode()


def encode_binary(examples: Examples) -> Iterator[bytes]:
    """Yield the header of a binary file, and then each example."""
    header = _pack_settings(_get_header_times(examples), examples.procs.get((None, None), ""))
    yield MAGIC_NUMBER + INT32.pack(FLOAT32.size) + header + INT32.pack(len(examples))
    for name, frequency, proc, events in _iterate_examples(examples):
        events_with_overrides = [event for event in events if event.times or event.proc]
        fields = [_pack_string(name), _pack_string(proc)]
        fields.append(EXAMPLE_HEADER.pack(frequency, len(events), len(events_with_overrides)))
        fields += [
            INT32.pack(event.event_index) + _pack_settings(event.times, event.proc)
            for event in events_with_overrides
        ]
        fields.append(INT32.pack(len(events)))
        fields += [
            _pack_pattern(event.event_index, event.inputs) + BOOL.pack(False) for event in events
        ]
        fields.append(INT32.pack(len(events)))
        fields += [_pack_pattern(event.event_index, event.targets) for event in events]
        yield b"".join(fields)


def _get_header_times(examples: Examples) -> list[float]:
    """Return each default time, from the first event that does not have its own."""
    is_default = ~np.asarray(examples.has_explicit_time)
    first_defaults = np.asarray(examples.times)[is_default.argmax(0), np.arange(len(TIME_NAMES))]
    return np.where(is_default.any(0), first_defaults, DEFAULT_TIMES).tolist()


def _iterate_examples(examples: Examples) -> Iterator[_ExampleRecord]:
    procs, times = examples.procs, np.asarray(examples.times)
    # A joined set can have several defaults, but a file has only one.
    is_override = np.asarray(examples.has_explicit_time) | (times != _get_header_times(examples))
    time_overrides = (
        row.tolist() if has_override else None
        for row, has_override in zip(
            np.where(is_override, times, np.nan), is_override.any(1), strict=True
        )
    )
    inputs = _iterate_patterns(examples.inputs, len(times))
    targets = _iterate_patterns(examples.targets, len(times))
    frequencies = np.asarray(examples.frequency).tolist()
    names_and_counts = zip(examples.names, examples.num_events, strict=True)
    for example_index, (name, event_count) in enumerate(names_and_counts):
        events = [
            _EventRecord(
                event_index=event_index,
                times=next(time_overrides),
                proc=procs.get((example_index, event_index), ""),
                inputs=next(inputs),
                targets=next(targets),
            )
            for event_index in range(event_count)
        ]
        proc = procs.get((example_index, None), "")
        yield _ExampleRecord(name, frequencies[example_index], proc, events)


def _iterate_patterns(groups: Mapping[str, Rows], event_count: int) -> Iterator[list[_Range]]:
    """Yield the ranges of all `groups` for each event."""
    if "" in groups:
        raise ValueError("Every group in `examples` must have a name to be written, got ''.")
    for start in range(0, event_count, _EVENTS_PER_CHUNK):
        events = np.arange(start, min(start + _EVENTS_PER_CHUNK, event_count))
        patterns: list[list[_Range]] = [[] for _ in events]
        for name, rows in groups.items():
            group_ranges = _iterate_group_ranges(name, rows.take(events))
            for pattern, ranges in zip(patterns, group_ranges, strict=True):
                pattern += ranges
        yield from patterns


def _iterate_group_ranges(group: str, rows: Rows) -> Iterator[list[_Range]]:
    """Yield the ranges of one group for each event. They are dense if `rows` is dense."""
    if isinstance(rows, DenseRows):
        for row in rows.to_array():
            yield [_DenseRange(group, row)]
        return
    units, values, starts = rows.units.tolist(), rows.values.tolist(), rows.starts.tolist()
    for event, default in enumerate(rows.default.tolist()):
        ranges: list[_Range] = [] if math.isnan(default) else [_SparseRange(group, default, None)]
        entries = range(starts[event], starts[event + 1])
        for value, equal_entries in itertools.groupby(entries, values.__getitem__):
            ranges.append(_SparseRange(group, value, [units[entry] for entry in equal_entries]))
        yield ranges


def _format_settings(times: list[float] | None, proc: str) -> str:
    named_times = zip(TIME_NAMES, times or (), strict=False)
    fields = [
        f"{name}: {_format_float(time)}" for name, time in named_times if not math.isnan(time)
    ]
    return " ".join([f"proc: {_format_string(proc)}", *fields] if proc else fields)


def _format_range(unit_range: _Range) -> str:
    group = _format_string(unit_range.group)
    if isinstance(unit_range, _DenseRange):
        bit_patterns = unit_range.values.view(np.int32).tolist()
        return f"({group}) {' '.join(map(_format_float_bits, bit_patterns))}"
    value = "" if unit_range.value == 1 else f" {_format_float(unit_range.value)}"
    units = "*" if unit_range.units is None else " ".join(map(str, unit_range.units))
    return f"{{{group}{value}}} {units}"


@functools.lru_cache(4096)
def _format_float_bits(bits: int) -> str:
    """Format a float32. The cache key is its bit pattern, because 0.0 == -0.0 and NaN != NaN."""
    return _format_float(float(np.int32(bits).view(np.float32)))


def _format_float(value: float) -> str:
    """Return the shortest literal that parses to the same float32."""
    if math.isnan(value):
        return "-"
    literal = str(np.float32(value)).removesuffix(".0")
    # Readers parse to float64 first, and double rounding can produce an adjacent float32.
    return literal if np.float32(float(literal)) == value else f"{value:.9g}"


@functools.lru_cache(256)
def _format_string(text: str) -> str:
    """Return a literal that parses to `text`. An identifier is unquoted."""
    if re.fullmatch(r"[^\W\d]\w*", text) and not NUMBER.fullmatch(text):
        return text
    for literal in [f"{{{text}}}", *filter(WORD.fullmatch, [text])]:
        try:
            if Scanner(f" {literal}").read_string() == text and set(text).isdisjoint("\r\0\x1a"):
                return literal
        except ParseError:
            continue
    raise ValueError(
        f"A text example file cannot represent the string {text!r} in `examples`: brackets and "
        f"quotes must balance, no line may start with #, and some control characters are not "
        f"preserved. Change the string, or pass binary=True."
    )


def _pack_settings(times: list[float] | None, proc: str) -> bytes:
    settings = {**DEFAULT_SETTINGS, **_ABSENT_DEFAULTS}
    settings |= zip(TIME_NAMES, times or [math.nan] * len(TIME_NAMES), strict=True)
    return _pack_string(proc) + SETTING_VALUES.pack(*settings.values())


def _pack_pattern(event_index: int, ranges: list[_Range]) -> bytes:
    """Pack an event list that contains only `event_index`, and then `ranges`."""
    fields = [INT32.pack(1), INT32.pack(event_index), INT32.pack(len(ranges))]
    for unit_range in ranges:
        fields.append(_pack_string(unit_range.group))
        if isinstance(unit_range, _DenseRange):
            values = unit_range.values
            fields += RANGE_HEADER.pack(len(values), False, 0), values.astype(">f4").tobytes()
        else:
            units = [-1] if unit_range.units is None else unit_range.units
            fields += INT32.pack(len(units)), BOOL.pack(True), FLOAT32.pack(unit_range.value)
            fields += map(INT32.pack, units)
    return b"".join(fields)


def _pack_string(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(
            f"An example file cannot represent the string {text!r} in `examples`, which contains "
            f"a null character."
        )
    return text.encode() + b"\0"
