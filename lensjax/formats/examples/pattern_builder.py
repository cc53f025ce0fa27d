"""The builder of the input patterns or the target patterns of an example set."""

from array import array
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lensjax.examples.storage import Rows, concatenate_ranges
from lensjax.formats.examples.limits import ResourceBudgets
from lensjax.formats.examples.schema import (
    FLOAT32,
    INFINITE_VALUE_MESSAGE,
    ParseError,
    Role,
    Spans,
    make_span_error,
    validate_finite,
)
from lensjax.formats.examples.unit_ranges import (
    UnitRanges,
    build_rows_from_ranges,
    convert_fills_to_defaults,
)
from lensjax.utils.validation import format_unknown_name

_RANGE_COST = 4  # Expanding a range uses as much memory as this number of values.


class PatternBuilder:
    """Accumulates ranges of values and assigns them to events.

    A reader calls `add_dense_range` and `add_sparse_range`, then `assign_ranges`. The group name
    "" selects the concatenation of all groups in `group_sizes`.

    Args:
        role: Whether the patterns are inputs or targets.
        group_sizes: The size of each group that has this role, in the network's order.
        ignored_groups: The groups that lack this role, and on which such values have no effect.
            A pattern that is both inputs and targets may name them.
        all_group_names: The names of the network's groups, with any role or none.
        rename: A map from the file's group names to the network's, or to None to skip a group.
        budgets: The resource limits of the file.
    """

    def __init__(
        self,
        role: Role,
        group_sizes: Mapping[str, int],
        ignored_groups: Collection[str],
        *,
        all_group_names: Collection[str],
        rename: Mapping[str, str | None],
        budgets: ResourceBudgets,
    ) -> None:
        self.role, self._group_sizes = role, group_sizes
        self._all_group_names, self._rename, self._budgets = all_group_names, rename, budgets
        self._ignored_groups = ignored_groups
        self._unshared_error: ParseError | None = None  # Raised unless the pattern is shared.
        group_starts = np.cumsum([0, *group_sizes.values()]).tolist()
        self._group_starts = dict(zip(group_sizes, group_starts, strict=False))
        self._extents = {"": (0, group_starts[-1])}  # A cache of `_resolve_extent`.
        # Flat buffers use less memory and time than one Python object for each record.
        self._values = bytearray()  # Big-endian float32.
        self._ranges = array("q")  # [range, 4]: first_unit, length, value_offset, value_stride.
        self._assignments = array("q")  # [assignment, 3]: event, range_start, range_end.
        self._first_unassigned_range = 0
        self._assigned_events: set[int] = set()  # The current example's events that have ranges.
        self._event_offset = 0

    def add_dense_range(self, group: str, first_unit: int, values: bytes) -> None:
        """Add big-endian float32 `values` for consecutive units from `first_unit`."""
        extent = self._extents.get(group) or self._resolve_extent(group)
        if extent is None or not values:
            return
        group_start, group_size = extent
        length = len(values) // 4
        if first_unit < 0 or first_unit + length > group_size:
            raise self._make_bounds_error(group, first_unit, length, group_size)
        # Each infinity starts with one of these bytes, and a byte search is much faster.
        if (0x7F in values or 0xFF in values) and np.isinf(np.frombuffer(values, ">f4")).any():
            raise ParseError(INFINITE_VALUE_MESSAGE)
        self._budgets.list_entries.consume(1)
        self._ranges.fromlist([group_start + first_unit, length, len(self._values) // 4, 1])
        self._values += values

    def add_sparse_range(self, group: str, value: float, unit_spans: Spans) -> None:
        """Add one `value` for all units in `unit_spans`."""
        extent = self._extents.get(group) or self._resolve_extent(group)
        if extent is None:
            return
        group_start, group_size = extent
        self._budgets.list_entries.consume(len(unit_spans) if unit_spans else 1)
        value_offset = len(self._values) // 4
        self._values += FLOAT32.pack(validate_finite(value))
        if unit_spans is None:
            self._ranges.fromlist([group_start, group_size, value_offset, 0])
        for first, last in unit_spans or ():
            if not first <= last < group_size:
                raise make_span_error("unit", first, last, group_size, self._format_group(group))
            self._ranges.fromlist([group_start + first, last + 1 - first, value_offset, 0])

    def assign_ranges(self, events: Sequence[int], event_offset: int, is_shared: bool) -> None:
        """Assign the ranges added since the last call to `events`, relative to `event_offset`.

        `is_shared` means that the ranges are both inputs and targets, which a binary file states
        only after them.
        """
        if self._unshared_error and not is_shared:
            raise self._unshared_error
        self._unshared_error = None
        range_start, range_end = self._first_unassigned_range, len(self._ranges) // 4
        self._first_unassigned_range = range_end
        if event_offset != self._event_offset:
            self._event_offset, self._assigned_events = event_offset, set()
        for event in events:
            if event in self._assigned_events:
                raise ParseError(f"Event {event} is assigned {self.role} twice.")
            if range_end > range_start:
                self._assigned_events.add(event)
                self._assignments.fromlist([event_offset + event, range_start, range_end])

    def build_rows(self, defaults: np.ndarray) -> dict[str, Rows]:
        """Return the rows of each group. Units outside all ranges take the `[event]` defaults."""
        assignments = np.asarray(self._assignments).reshape(-1, 3)
        event_order = np.argsort(assignments[:, 0], kind="stable")
        events, range_starts, range_ends = assignments[event_order].T
        range_counts = range_ends - range_starts
        self._budgets.values.consume(_RANGE_COST * int(range_counts.sum()))
        range_table = np.asarray(self._ranges).reshape(-1, 4)
        columns = range_table[concatenate_ranges(range_starts, range_counts)].T
        ranges = UnitRanges(np.repeat(events, range_counts), *columns)
        values = np.frombuffer(self._values, ">f4").astype(np.float32)
        rows = {}
        for name, size in self._group_sizes.items():
            group_ranges = ranges.clip_to_group(self._group_starts[name], size)
            group_ranges, group_defaults = convert_fills_to_defaults(
                group_ranges, values, defaults, size
            )
            self._budgets.values.consume(int(group_ranges.length.sum()))
            rows[name] = build_rows_from_ranges(group_ranges, values, group_defaults, size)
        return rows

    def _resolve_extent(self, group: str) -> tuple[int, int] | None:
        """Return the first unit and the size of the file's `group`, or None if it is skipped."""
        name = self._rename.get(group, group)
        if name is None:
            return None
        if name in self._ignored_groups:
            self._unshared_error = self._make_unknown_group_error(group, name)
            return None
        if name not in self._group_sizes:
            raise self._make_unknown_group_error(group, name)
        self._extents[group] = self._group_starts[name], self._group_sizes[name]
        return self._extents[group]

    def _make_unknown_group_error(self, group: str, resolved_name: str) -> ParseError:
        kind = f"{self.role.group_type} group"
        if resolved_name in self._all_group_names:
            cause = f"The file has {self.role} for {resolved_name!r}, which is not an {kind}."
        else:
            cause = format_unknown_name(kind, resolved_name, self._group_sizes)
        return ParseError(
            f"{cause} Pass rename={{{group!r}: <group>}} to assign its values to another group, "
            f"or rename={{{group!r}: None}} to skip them."
        )

    def _make_bounds_error(
        self, group: str, first_unit: int, length: int, group_size: int
    ) -> ParseError:
        container = self._format_group(group)
        if first_unit < 0 or first_unit >= max(group_size, 1):
            return make_span_error("unit", first_unit, first_unit, group_size, container)
        return ParseError(
            f"Too many values: {length}, starting at unit {first_unit}, for the {group_size} units "
            f"in {container}. Check the group sizes, and that each example ends with ';'."
        )

    def _format_group(self, group: str) -> str:
        return f"group {group!r}" if group else f"the {self.role} {dict(self._group_sizes)}"
