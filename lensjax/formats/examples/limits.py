"""Limits on the memory and time that reading an example file can use."""

from typing import NamedTuple

from lensjax.formats.examples.schema import ParseError

MAX_LIST_LENGTH = 10**6  # Each element is temporarily a Python object of about 100 bytes.
MAX_BRACKET_DEPTH = 1000


class ResourceBudget:
    """A limit on the total amount of one resource that a file can request."""

    def __init__(self, resource: str, limit: int) -> None:
        self._resource, self._limit, self._remaining = resource, limit, limit

    def consume(self, amount: int) -> None:
        """Subtract `amount`, and raise `ParseError` if the total exceeds the limit."""
        self._remaining -= amount
        if self._remaining < 0:
            raise ParseError(
                f"The file specifies more than {self._limit:,} {self._resource}, the maximum for "
                f"its size. If the file is correct, decompress it if it is compressed, or build "
                f"the set with `Examples.from_arrays`."
            )


class ResourceBudgets(NamedTuple):
    """The budgets of one file."""

    events: ResourceBudget
    list_entries: ResourceBudget
    values: ResourceBudget


def create_budgets(file_size: int, decompressed_size: int) -> ResourceBudgets:
    """Return budgets that scale with `file_size`, the number of bytes on disk.

    A corrupt count or a highly compressed file therefore cannot cause a large allocation.
    """
    max_event_count = min(10**6 + 10 * file_size, 10**8)
    max_value_count = min(4 * 10**6 + 500 * file_size + decompressed_size, 10**9)
    return ResourceBudgets(
        events=ResourceBudget("events", max_event_count),
        list_entries=ResourceBudget("ranges, spans and listed events", 4 * max_event_count),
        values=ResourceBudget("values", max_value_count),
    )


def validate_list_length(length: int) -> None:
    """Raise `ParseError` if `length` exceeds `MAX_LIST_LENGTH`."""
    if length > MAX_LIST_LENGTH:
        raise ParseError(f"A range or list exceeds the maximum of {MAX_LIST_LENGTH:,} numbers.")
