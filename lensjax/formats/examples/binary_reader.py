"""The reader of binary example files (.bex)."""

import struct
from collections.abc import Sequence
from typing import Any

from lensjax.formats.examples.builder import ExampleSetBuilder
from lensjax.formats.examples.limits import validate_list_length
from lensjax.formats.examples.pattern_builder import PatternBuilder
from lensjax.formats.examples.schema import (
    BOOL,
    EXAMPLE_HEADER,
    FLOAT32,
    INT32,
    MAGIC_NUMBER,
    RANGE_HEADER,
    SETTING_NAMES,
    SETTING_VALUES,
    ParseError,
    Spans,
    validate_frequency,
    validate_setting,
)
from lensjax.formats.files import format_encoding_error

# Counts are read as unsigned, so a negative count is reported as a read past the end of the file.
_COUNT = struct.Struct(">I")
_EVENT_LIST_HEADER = struct.Struct(">Ii")  # Entry count, first entry.
_TRUNCATED_MESSAGE = "Unexpected end of file: it is truncated or corrupt."


class BinaryReader:
    """Parses `data`, which starts with `MAGIC_NUMBER`, into `builder`."""

    def __init__(self, data: bytes, encoding: str, builder: ExampleSetBuilder) -> None:
        self._data, self._encoding, self._builder = data, encoding, builder
        self._offset = len(MAGIC_NUMBER)

    def format_location(self) -> str:
        """Return the current byte offset, for an error message."""
        return f"byte {min(self._offset, len(self._data))}"

    def read_file(self) -> None:
        """Read the header and all examples."""
        try:
            for _ in range(self._read_header()):
                self._read_example()
        except struct.error:
            raise ParseError(_TRUNCATED_MESSAGE) from None
        if self._offset < len(self._data):
            raise ParseError(
                "The file has trailing data after the last example that its header declares. If "
                "files were concatenated, read them separately and use `Examples.join`."
            )

    def _read_header(self) -> int:
        """Read the file header and return the example count."""
        (float_size,) = self._unpack_fields(INT32)
        if float_size != FLOAT32.size:
            raise ParseError(
                f"The size of a real must be 4 bytes, got {float_size}. "
                f"Save the set as text in LENS."
            )
        self._builder.add_proc(self._read_string())
        for name, value in self._read_settings(in_header=True).items():
            self._builder.set_header_setting(name, value)
        return self._unpack_fields(_COUNT)[0]

    def _read_example(self) -> None:
        builder = self._builder
        builder.names.append("")  # An error in the name is then attributed to this example.
        builder.names[-1] = self._read_string()
        if proc := self._read_string():
            builder.add_proc(proc)
        frequency, event_count, override_count = self._unpack_fields(EXAMPLE_HEADER)
        builder.add_events(validate_frequency(frequency), event_count)
        for _ in range(override_count):
            (event,) = self._unpack_fields(INT32)
            events = builder.expand_event_spans([(event, event)])
            builder.add_proc(self._read_string(), event)
            builder.set_event_settings(events, self._read_settings(in_header=False))
        for _ in range(self._unpack_fields(_COUNT)[0]):
            events, ranges_offset = self._read_event_list(), self._offset
            self._read_ranges(builder.inputs)
            (is_shared,) = self._unpack_fields(BOOL)
            builder.inputs.assign_ranges(events, builder.event_offset, is_shared)
            if is_shared:  # The ranges are also the targets of these events.
                events = self._read_event_list()
                end_offset, self._offset = self._offset, ranges_offset
                self._read_ranges(builder.targets)
                builder.targets.assign_ranges(events, builder.event_offset, is_shared)
                self._offset = end_offset
        for _ in range(self._unpack_fields(_COUNT)[0]):
            events = self._read_event_list()
            self._read_ranges(builder.targets)
            builder.targets.assign_ranges(events, builder.event_offset, is_shared=False)

    def _read_event_list(self) -> list[int]:
        entry_count, first_event = _EVENT_LIST_HEADER.unpack_from(self._data, self._offset)
        if entry_count == 1 and 0 <= first_event < self._builder.event_count:  # The common case.
            self._offset += _EVENT_LIST_HEADER.size
            return [first_event]
        if not entry_count:
            raise ParseError("An event list is empty: the file is corrupt.")
        self._offset += _COUNT.size
        return self._builder.expand_event_spans(_decode_spans(self._read_integers(entry_count)))

    def _read_ranges(self, patterns: PatternBuilder) -> None:
        for _ in range(self._unpack_fields(_COUNT)[0]):
            group = self._read_string()
            entry_count, is_sparse, first_unit = self._unpack_fields(RANGE_HEADER)
            if is_sparse:  # The last field of the header is then a value, not a unit index.
                (value,) = FLOAT32.unpack_from(self._data, self._offset - FLOAT32.size)
                units = self._read_integers(entry_count)
                spans = None if entry_count == 1 and units[0] < 0 else _decode_spans(units)
                patterns.add_sparse_range(group, value, spans)
            else:
                values = self._read_bytes(entry_count * FLOAT32.size)
                patterns.add_dense_range(group, first_unit, values)

    def _read_settings(self, in_header: bool) -> dict[str, float]:
        settings = zip(SETTING_NAMES, self._unpack_fields(SETTING_VALUES), strict=True)
        return {name: validate_setting(name, value, in_header) for name, value in settings}

    def _unpack_fields(self, layout: struct.Struct) -> tuple[Any, ...]:
        """Read one record. The field types depend on `layout`, as in `struct.unpack`."""
        start = self._offset
        self._offset = start + layout.size
        return layout.unpack_from(self._data, start)

    def _read_integers(self, integer_count: int) -> tuple[int, ...]:
        data = self._read_bytes(integer_count * INT32.size)
        validate_list_length(integer_count)
        return struct.unpack(f">{integer_count}i", data)

    def _read_bytes(self, byte_count: int) -> bytes:
        start = self._offset
        self._offset = end = start + byte_count
        if end > len(self._data):
            raise ParseError(_TRUNCATED_MESSAGE)
        return self._data[start:end]

    def _read_string(self) -> str:
        start = self._offset
        end = self._data.find(0, start)
        if end < 0:
            raise ParseError(_TRUNCATED_MESSAGE)
        self._offset = end + 1
        try:
            return self._data[start:end].decode(self._encoding) if end > start else ""
        except UnicodeError:
            raise ParseError(format_encoding_error(self._encoding)) from None


def _decode_spans(entries: Sequence[int]) -> Spans:
    """Convert `entries` to spans. An entry `-last` ends the span that the previous entry starts."""
    spans, is_span_open = [], False
    for entry in entries:
        if entry >= 0:
            spans.append((entry, entry))
        elif is_span_open:
            spans[-1] = spans[-1][0], -entry
        else:
            raise ParseError(f"A span ends at {-entry} but has no start: the file is corrupt.")
        is_span_open = entry >= 0
    return spans
