"""The public functions that read and write example files."""

import codecs
import functools
import os
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Protocol

from lensjax.examples.example_set import Examples
from lensjax.formats.examples.binary_reader import BinaryReader
from lensjax.formats.examples.builder import ExampleSetBuilder
from lensjax.formats.examples.limits import create_budgets
from lensjax.formats.examples.pattern_builder import PatternBuilder
from lensjax.formats.examples.schema import MAGIC_NUMBER, ParseError, Role
from lensjax.formats.examples.text_reader import TextReader
from lensjax.formats.examples.writers import encode_binary, encode_text
from lensjax.formats.files import (
    DEFAULT_ENCODING,
    FileError,
    decode_text,
    find_file,
    open_for_writing,
    read_file_bytes,
)
from lensjax.network.model import NetworkBase
from lensjax.utils.types import FilePath, Signal
from lensjax.utils.validation import match_option, validate_count, validate_names

type GroupSizes = Mapping[str, int]
"""The number of units in each group, by name, in the network's order."""

# The built-in types that read each signal in a group that lacks the corresponding role.
_READER_TYPES = {
    Signal.EXTERNAL_INPUTS: ("HARD_CLAMP", "SOFT_CLAMP", "WEAK_CLAMP", "INCR_CLAMP", "OUT_BOLTZ"),
    Signal.TARGETS: ("OUT_BOLTZ",),
}


class ProcPolicy(StrEnum):
    """Whether `read_examples` rejects a file that contains Tcl procs, or stores them as text."""

    REJECT = "reject"
    KEEP = "keep"


class SupportsGroupSizes(Protocol):
    """The attributes of a network that `read_examples` uses."""

    @property
    def input_sizes(self) -> GroupSizes: ...
    @property
    def target_sizes(self) -> GroupSizes: ...
    @property
    def group_sizes(self) -> GroupSizes: ...


class _GroupLayout(NamedTuple):
    input_sizes: GroupSizes
    target_sizes: GroupSizes
    all_group_names: list[str]


def read_examples(
    path: FilePath,
    network: SupportsGroupSizes | None = None,
    *,
    inputs: GroupSizes | None = None,
    targets: GroupSizes | None = None,
    rename: Mapping[str, str | None] | None = None,
    procs: ProcPolicy | str = ProcPolicy.REJECT,
    encoding: str = DEFAULT_ENCODING,
) -> Examples:
    """Read a LENS example file, in text or binary format.

    The file does not store group sizes, so pass either `network`, or `inputs` and `targets`.

    Args:
        path: The file to read. It is decompressed if its name ends in .gz or .bz2, and those
            suffixes are tried if it does not exist. The format is detected from its contents.
        network: The network whose INPUT and OUTPUT groups receive the values.
        inputs: The input groups as `{name: size}`, in the network's order.
        targets: The target groups as `{name: size}`, in the network's order.
        rename: A map from the file's group names to the network's, or to None to skip a group.
        procs: "reject" raises an error if the file contains Tcl procs, and "keep" stores them as
            text. They are never run.
        encoding: The encoding of a text file, or of the strings in a binary file.

    Returns:
        The example set. Each example has `[event, unit]` float32 values for every input group and
        target group, with NaN for an absent value.

    Raises:
        FileError: If the file is invalid. The message names the line or byte, the example and the
            cause.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "xor.ex")
        ...     _ = path.write_text("name: dense I: 0 1 T: 1; name: sparse i: 0-1 T: 0;")
        ...     examples = lj.read_examples(path, inputs={"input": 2}, targets={"output": 1})
        >>> examples.names
        ['dense', 'sparse']
        >>> examples["sparse"].inputs["input"].tolist()
        [[1.0, 1.0]]
    """
    rename = rename or {}
    layout = _resolve_group_layout(network, inputs, targets)
    new_names = (name for name in rename.values() if name is not None)
    validate_names("group in `rename`", new_names, layout.all_group_names)
    proc_policy = match_option("`procs` option", procs, ProcPolicy)
    codecs.lookup(encoding)  # Raises LookupError even if the file has no strings to decode.
    path = find_file(path)
    data = read_file_bytes(path)
    file_size = os.path.getsize(path) or len(data)  # A pipe reports size 0.
    budgets = create_budgets(file_size, len(data))
    create_pattern_builder = functools.partial(
        PatternBuilder, all_group_names=layout.all_group_names, rename=rename, budgets=budgets
    )
    ignored_inputs = _find_ignored_groups(network, layout, Signal.EXTERNAL_INPUTS)
    ignored_targets = _find_ignored_groups(network, layout, Signal.TARGETS)
    builder = ExampleSetBuilder(
        inputs=create_pattern_builder(Role.INPUTS, layout.input_sizes, ignored_inputs),
        targets=create_pattern_builder(Role.TARGETS, layout.target_sizes, ignored_targets),
        keep_procs=proc_policy is ProcPolicy.KEEP,
        budgets=budgets,
    )
    reader = (
        BinaryReader(data, encoding, builder)
        if data.startswith(MAGIC_NUMBER)
        else TextReader(decode_text(data, path, encoding), builder)
    )
    del data  # Reduces peak memory: a TextReader needs only the decoded text.
    try:
        reader.read_file()
    except ParseError as error:
        location = f"{reader.format_location()}, {builder.format_location()}"
        raise FileError(f"{os.fspath(path)}, {location}: {error}") from None
    del reader
    try:
        return builder.build_examples()
    except ParseError as error:
        raise FileError(f"{os.fspath(path)}: {error}") from None


def write_examples(path: FilePath, examples: Examples, *, binary: bool | None = None) -> None:
    """Write an example set to a file that LENS and `read_examples` can read.

    Every float32 is preserved exactly. Each range names its group, so a LENS network that loads
    the file must use the same group names. Groups that are not in `examples` load as absent.

    Args:
        path: The file to create or replace. It is compressed if its name ends in .gz or .bz2.
        examples: The example set to write.
        binary: Whether to use the binary format. By default, it is used if one of the file name's
            suffixes is .bex.

    Raises:
        ValueError: If the format cannot represent a name or a proc. No file is then written.

    Examples:
        >>> import pathlib, tempfile
        >>> examples = lj.Examples.from_arrays({"input": [[0, 0.5]]}, {"output": [[1]]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "train.ex")
        ...     lj.write_examples(path, examples)
        ...     path.read_text().splitlines()[-2:]
        ['I: (input) 0 0.5', 'T: (output) 1;']
    """
    if not isinstance(examples, Examples):
        raise TypeError(
            f"`examples` must be an `Examples`, got {type(examples).__name__}. "
            f"Pass the path first, and then the example set."
        )
    if binary is None:
        binary = ".bex" in Path(os.fspath(path).lower()).suffixes
    with open_for_writing(path) as stream:
        stream.writelines(encode_binary(examples) if binary else encode_text(examples))


def _resolve_group_layout(
    network: SupportsGroupSizes | None, inputs: GroupSizes | None, targets: GroupSizes | None
) -> _GroupLayout:
    """Return the validated groups of `network`, or of `inputs` and `targets`."""
    remedy = "inputs={name: size} and targets={name: size}"
    network_sizes: GroupSizes = {}
    if network is not None:
        if not hasattr(network, "group_sizes"):
            raise TypeError(
                f"`network` must be a network, got {type(network).__name__}. "
                f"To specify sizes directly, pass {remedy}."
            )
        if inputs is not None or targets is not None:
            raise TypeError(
                f"Pass either `network`, or `inputs` and `targets`, got `network` with "
                f"inputs={inputs!r} and targets={targets!r}."
            )
        inputs, targets = network.input_sizes, network.target_sizes
        network_sizes = network.group_sizes
    inputs, targets = _validate_sizes("inputs", inputs), _validate_sizes("targets", targets)
    if not inputs and not targets:
        raise ValueError(
            f"No input or target groups were specified, and an example file does not store group "
            f"sizes. Pass a `network` with INPUT or OUTPUT groups, or {remedy}."
        )
    return _GroupLayout(inputs, targets, list({**inputs, **targets, **network_sizes}))


def _find_ignored_groups(
    network: SupportsGroupSizes | None, layout: _GroupLayout, signal: Signal
) -> set[str]:
    """Return the groups that have only the other role, and whose `signal` nothing reads.

    LENS's `B:` sets both signals of a named group, whatever its type. A set can store only those
    of the group's roles, so dropping a signal that the network reads would change the results.
    """
    inputs, targets = layout.input_sizes.keys(), layout.target_sizes.keys()
    names = inputs - targets if signal is Signal.TARGETS else targets - inputs
    if isinstance(network, NetworkBase):
        for group in network.architecture.groups:
            names -= {source.group for source in group.sources if source.signal == signal}
            if group.has_custom_types or group.has(*_READER_TYPES[signal]):
                names.discard(group.name)
    return names


def _validate_sizes(parameter: str, sizes: GroupSizes | None) -> GroupSizes:
    if not isinstance(sizes, Mapping | None):
        raise TypeError(
            f'`{parameter}` must map group names to sizes, such as {{"name": 10}}, got {sizes!r}.'
        )
    return {
        name: validate_count(f"`{parameter}[{name!r}]`", size)
        for name, size in (sizes or {}).items()
    }
