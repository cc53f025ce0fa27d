"""The reader of text example files (.ex). docs/files.md specifies the grammar."""

import re

from lensjax.formats.examples.builder import ExampleSetBuilder
from lensjax.formats.examples.limits import validate_list_length
from lensjax.formats.examples.pattern_builder import PatternBuilder
from lensjax.formats.examples.scanner import (
    CLOSING_DELIMITERS,
    INTEGER,
    NUMBER,
    Scanner,
    parse_float,
)
from lensjax.formats.examples.schema import (
    SETTING_NAMES,
    ParseError,
    validate_frequency,
    validate_setting,
)
from lensjax.utils.validation import format_unknown_name

_SETTING_KEYS = {f"{name}:": name for name in SETTING_NAMES}
_PATTERN_KEYS = ("I:", "T:", "B:", "i:", "t:", "b:")
_EXAMPLE_KEYS = ("name:", "freq:", "proc:")
_OBSOLETE_SIZES = re.compile(r"\s*+\d++\s++\d++", re.ASCII)


class TextReader:
    """Parses `text` into `builder`."""

    def __init__(self, text: str, builder: ExampleSetBuilder) -> None:
        self._scanner, self._builder = Scanner(text), builder
        inputs, targets = builder.inputs, builder.targets
        self._pattern_builders = {"i": [inputs], "t": [targets], "b": [inputs, targets]}
        # For each role: the event after the highest that has a pattern, and any unused event list.
        self._next_event: dict[PatternBuilder, int] = {}
        self._pending_events: dict[PatternBuilder, list[int]] = {}

    def format_location(self) -> str:
        """Return the current line number, for an error message."""
        return f"line {self._scanner.compute_line_number()}"

    def read_file(self) -> None:
        """Read the header and all examples."""
        self._read_header()
        while self._scanner.token:
            self._read_example_header()
            self._read_example_body()

    def _read_header(self) -> None:
        scanner, procs = self._scanner, []
        if sizes_match := _OBSOLETE_SIZES.match(scanner.text):
            scanner.offset = sizes_match.end()
        while scanner.read_token() in _SETTING_KEYS or scanner.token == "proc:":
            if scanner.token == "proc:":
                procs.append(self._read_proc())
            else:
                self._builder.set_header_setting(*self._read_setting(in_header=True))
        self._builder.add_proc("\n".join(procs))  # LENS runs every proc in the header.
        if scanner.token == ";":
            scanner.read_token()

    def _read_example_header(self) -> None:
        scanner, builder = self._scanner, self._builder
        builder.names.append("")
        frequency, event_count, count_offset = 1.0, 1, scanner.error_offset
        while True:
            if scanner.token == "name:":
                builder.names[-1] = scanner.read_string()
            elif scanner.token == "freq:":
                frequency = validate_frequency(scanner.read_float())
            elif scanner.token == "proc:":
                builder.add_proc(self._read_proc())
            elif "0" <= scanner.token[:1] <= "9":
                if not re.fullmatch(INTEGER, scanner.token):
                    raise scanner.make_syntax_error("an event count of at most 18 digits")
                event_count, count_offset = int(scanner.token), scanner.error_offset
            else:
                break
            scanner.read_token()
        saved_offset, scanner.error_offset = scanner.error_offset, count_offset
        builder.add_events(frequency, event_count)
        scanner.error_offset = saved_offset

    def _read_example_body(self) -> None:
        scanner = self._scanner
        self._next_event, self._pending_events = {}, {}
        while scanner.token != ";":
            if scanner.token in _PATTERN_KEYS:
                self._read_pattern()
            elif scanner.token == "[":
                self._read_event_list()
            else:
                raise self._make_token_error("inputs, targets, an event list or the closing ';'")
        scanner.read_token()

    def _read_event_list(self) -> None:
        scanner, builder = self._scanner, self._builder
        event_spans: list[tuple[int, int]] = []
        while (spans := scanner.read_spans()) != []:
            event_spans += [(0, builder.event_count - 1)] if spans is None else spans
            validate_list_length(len(event_spans))
        events = builder.expand_event_spans(event_spans or None)
        settings, proc = {}, ""
        while scanner.read_token() != "]":
            if scanner.token in _SETTING_KEYS:
                name, value = self._read_setting(in_header=False)
                settings[name] = value
            elif scanner.token == "proc:":
                proc = self._read_proc()
            else:
                raise self._make_token_error("a setting or the ']' of an unclosed event list")
        builder.set_event_settings(events, settings)
        for event in events if proc else ():
            builder.add_proc(proc, event)
        self._pending_events = dict.fromkeys(self._pattern_builders["b"], events)
        scanner.read_token()

    def _read_pattern(self) -> None:
        scanner, builder = self._scanner, self._builder
        key, key_offset = scanner.token[0], scanner.error_offset
        pattern_builders = self._pattern_builders[key.lower()]
        event_lists = [self._pop_next_events(patterns) for patterns in pattern_builders]
        active_value = builder.get_event_setting(
            event_lists[0][0], "actT" if key in "Tt" else "actI"
        )
        is_sparse, group, literal = key.islower(), "", ""
        while True:
            if is_sparse:
                unit_spans = scanner.read_spans()
                for patterns in pattern_builders:
                    value = parse_float(literal) if literal else active_value
                    patterns.add_sparse_range(group, value, unit_spans)
            else:
                values = scanner.read_packed_floats()
                for patterns in pattern_builders:
                    patterns.add_dense_range(group, int(literal or 0), values)
            if scanner.read_token() not in ("(", "{"):
                break
            is_sparse = scanner.token == "{"
            group, literal = self._read_range_header()
        saved_offset, scanner.error_offset = scanner.error_offset, key_offset
        for patterns, events in zip(pattern_builders, event_lists, strict=True):
            patterns.assign_ranges(events, builder.event_offset, is_shared=key in "Bb")
        scanner.error_offset = saved_offset

    def _pop_next_events(self, patterns: PatternBuilder) -> list[int]:
        """Return the events that receive the next pattern of `patterns`, and advance past them."""
        next_event = self._next_event.get(patterns, 0)
        events = self._pending_events.pop(patterns, None) or [next_event]
        if events[0] >= self._builder.event_count:
            raise ParseError(
                f"The file has {patterns.role} for event {next_event}, which is out of range: the "
                f"event count of this example is {self._builder.event_count}, and indices start at "
                f"0. Is a preceding ';' missing, or the event count at the start of the example?"
            )
        self._next_event[patterns] = max(next_event, events[-1] + 1)
        return events

    def _read_range_header(self) -> tuple[str, str]:
        """Return the group name and the numeric literal in a range's brackets, or "" if omitted."""
        scanner = self._scanner
        opening_bracket, start = scanner.token, scanner.error_offset
        literal_kind = "value" if opening_bracket == "{" else "first unit"
        expected = (
            f"a group, a {literal_kind} or the {CLOSING_DELIMITERS[opening_bracket]!r} "
            f"of an unclosed {opening_bracket!r}"
        )
        group = literal = ""
        while (character := scanner.peek_character()) != CLOSING_DELIMITERS[opening_bracket]:
            if character in ("", ";", ")", "}", "]"):
                raise scanner.make_syntax_error(expected)
            word = scanner.read_string()
            if character in CLOSING_DELIMITERS or not NUMBER.fullmatch(word.replace(",", ".")):
                is_valid, group = not group, word
            else:
                match = re.fullmatch(NUMBER if opening_bracket == "{" else INTEGER, word)
                is_valid, literal = bool(match) and not literal, word
            if not is_valid:
                raise scanner.make_syntax_error(expected)
        scanner.offset, scanner.error_offset = scanner.offset + 1, start
        return group, literal

    def _read_setting(self, in_header: bool) -> tuple[str, float]:
        name = _SETTING_KEYS[self._scanner.token]
        return name, validate_setting(name, self._scanner.read_float(), in_header)

    def _read_proc(self) -> str:
        return self._builder.validate_proc(self._scanner.read_string())

    def _make_token_error(self, expected: str) -> ParseError:
        token, valid_keys = self._scanner.token, (*_EXAMPLE_KEYS, *_SETTING_KEYS, *_PATTERN_KEYS)
        if token[1:].endswith(":") and token not in valid_keys:
            return ParseError(format_unknown_name("key", token[-40:], valid_keys))
        hint = ""
        if token in _SETTING_KEYS:
            hint = " A setting must be at the start of the file, or in an event list."
        elif token in _EXAMPLE_KEYS or not token:
            hint = " Is a ';' missing, or the file truncated?"
        if self._builder.names[-1] and not self._next_event:
            hint += (
                " An unquoted name ends at whitespace, not at ';' or ',': write name: {two words}."
            )
        return ParseError(f"{self._scanner.make_syntax_error(expected)}{hint}")
