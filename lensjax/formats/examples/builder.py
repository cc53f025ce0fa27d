"""The builder in which the text and binary readers accumulate an example set."""

from array import array
from collections.abc import Mapping

import numpy as np

from lensjax.examples.example_set import TIME_NAMES, Examples, Labels, assemble_examples
from lensjax.formats.examples.limits import ResourceBudgets
from lensjax.formats.examples.pattern_builder import PatternBuilder
from lensjax.formats.examples.schema import (
    DEFAULT_SETTINGS,
    SETTING_NAMES,
    ParseError,
    Spans,
    make_span_error,
)

_SETTING_COLUMNS = {name: column for column, name in enumerate(SETTING_NAMES)}
_INHERITED_TIMES = array("f", [np.nan] * len(TIME_NAMES))  # NaN selects the time in the header.


class ExampleSetBuilder:
    """Accumulates examples in file order. Event indices are relative to the current example.

    Attributes:
        inputs: The builder of the input patterns.
        targets: The builder of the target patterns.
        names: The example names. A reader appends a name to start an example.
        event_offset: The index in the set of the current example's first event.
        event_count: The number of events in the current example.
    """

    def __init__(
        self,
        *,
        inputs: PatternBuilder,
        targets: PatternBuilder,
        keep_procs: bool,
        budgets: ResourceBudgets,
    ) -> None:
        self.inputs, self.targets = inputs, targets
        self.names: list[str] = []
        self.event_offset = self.event_count = 0
        self._keep_procs, self._budgets = keep_procs, budgets
        self._frequencies: list[float] = []
        self._event_counts: list[int] = []
        self._procs: dict[tuple[int | None, int | None], str] = {}
        self._header_settings = array("f", DEFAULT_SETTINGS.values())
        self._event_settings = array("f")  # [event, setting], flattened.

    def set_header_setting(self, name: str, value: float) -> None:
        """Set the default of the setting `name` for all events."""
        self._header_settings[_SETTING_COLUMNS[name]] = value

    def add_events(self, frequency: float, event_count: int) -> None:
        """Record the frequency of the current example, and allocate its events."""
        if event_count < 1:
            raise ParseError(f"An example must have at least 1 event, got {event_count}.")
        self._budgets.events.consume(event_count)
        self.event_offset += self.event_count
        self.event_count = event_count
        self._frequencies.append(frequency)
        self._event_counts.append(event_count)
        self._event_settings += (
            _INHERITED_TIMES + self._header_settings[len(TIME_NAMES) :]
        ) * event_count

    def expand_event_spans(self, spans: Spans) -> list[int]:
        """Return the event indices in `spans`, sorted and without duplicates."""
        events: set[int] = set()
        for first, last in [(0, self.event_count - 1)] if spans is None else spans:
            if not 0 <= first <= last < self.event_count:
                raise make_span_error("event", first, last, self.event_count, "this example")
            self._budgets.list_entries.consume(last + 1 - first)
            events.update(range(first, last + 1))
        return sorted(events)

    def set_event_settings(self, events: list[int], settings: Mapping[str, float]) -> None:
        """Override the header's settings for `events`."""
        for name, value in settings.items():
            for event in events:
                self._event_settings[self._get_setting_index(event, name)] = value

    def get_event_setting(self, event: int, name: str) -> float:
        """Return the current value of the setting `name` for `event`."""
        return self._event_settings[self._get_setting_index(event, name)]

    def validate_proc(self, proc: str) -> str:
        """Return `proc` if it is blank or `keep_procs` is true."""
        if proc.strip() and not self._keep_procs:
            raise ParseError(
                "The file contains a proc: Tcl code that LENS runs and lensjax does not, so the "
                'model may behave differently. Pass procs="keep" to read the file and store its '
                "procs as text."
            )
        return proc

    def add_proc(self, proc: str, event: int | None = None) -> None:
        """Attach `proc` to `event`, to the current example, or in the header to the set."""
        key = (len(self.names) - 1 if self.names else None, event)
        if self.validate_proc(proc) and self._keep_procs:
            self._procs[key] = proc

    def format_location(self) -> str:
        """Return the index and name of the current example, for an error message."""
        if not self.names:
            return "header"
        name = f" ({self.names[-1][:60]!r})" if self.names[-1] else ""
        return f"example {len(self.names) - 1}{name}"

    def build_examples(self) -> Examples:
        """Return the accumulated example set."""
        if not self.names:
            raise ParseError("The file contains no examples.")
        settings = np.asarray(self._event_settings).reshape(-1, len(SETTING_NAMES))
        times = settings[:, : len(TIME_NAMES)]
        has_explicit_time = ~np.isnan(times)
        header_times = np.asarray(self._header_settings)[: len(TIME_NAMES)]
        return assemble_examples(
            self.inputs.build_rows(settings[:, _SETTING_COLUMNS["defI"]]),
            self.targets.build_rows(settings[:, _SETTING_COLUMNS["defT"]]),
            np.array(self._event_counts),
            np.where(has_explicit_time, times, header_times),
            has_explicit_time,
            np.array(self._frequencies),
            Labels(self.names, self._procs),
        )

    def _get_setting_index(self, event: int, name: str) -> int:
        return (self.event_offset + event) * len(SETTING_NAMES) + _SETTING_COLUMNS[name]
