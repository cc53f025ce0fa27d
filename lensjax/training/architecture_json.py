"""An architecture as JSON. Custom functions are stored by name, and supplied again on loading."""

import copy
from collections.abc import Callable, Iterable

from lensjax.network.architecture import Architecture, GroupSpec, Pattern, ProjectionSpec, Source
from lensjax.network.error_types import ErrorType
from lensjax.network.type_resolution import GroupType, get_built_in_type
from lensjax.outputs.output_type import OutputKind, OutputType
from lensjax.outputs.pipeline import flatten_types, to_output_type
from lensjax.outputs.state import NoiseKind
from lensjax.training.saved_keys import get_attribute_values, get_saved_values
from lensjax.utils.types import NetworkType, PyTree, Signal

type Json = dict[str, PyTree]
type CustomFunction = OutputType | ErrorType

_OPTIONAL_FLAGS = ("lens_compatible", "group_crit_required")


def is_custom(function: CustomFunction) -> bool:
    return function != get_built_in_type(function.name)


def get_declared_values(function: CustomFunction) -> Json:
    """Return the arguments of the function's decorator that a model reads after it is built."""
    if isinstance(function, ErrorType):
        return {"per_unit": function.per_unit}
    values: Json = {"kind": function.kind, "settings": dict(function.settings)}
    return values | ({"trainable": list(function.trainable)} if function.trainable else {})


def _encode_function(function: CustomFunction) -> Json:
    return {"function": function.name} | get_declared_values(function)


def encode_architecture(
    architecture: Architecture, encode_function: Callable[[CustomFunction], Json] = _encode_function
) -> Json:
    _validate_unique_names(architecture)

    def encode_type(type_: GroupType) -> str | Json:
        if isinstance(type_, str):
            return type_
        return encode_function(type_) if is_custom(type_) else type_.name

    def encode_group(group: GroupSpec) -> Json:
        return get_saved_values(group) | {
            "output_types": list(map(encode_type, group.output_types)),
            "cost_types": list(map(encode_type, group.cost_types)),
        }

    # They are omitted by default, so that the digests in version 1 checkpoints remain valid.
    options = {name: True for name in _OPTIONAL_FLAGS if getattr(architecture, name)}
    return (
        get_saved_values(architecture)
        | options
        | {
            "groups": list(map(encode_group, architecture.groups)),
            "projections": list(map(get_saved_values, architecture.projections)),
        }
    )


def decode_architecture(data: Json, functions: Iterable[object]) -> Architecture:
    custom_types = (
        function if isinstance(function, ErrorType) else to_output_type(function)
        for function in flatten_types([functions])
    )
    custom_types_by_name = {type_.name: type_ for type_ in custom_types}

    def decode_type(encoded: str | Json) -> GroupType:
        if isinstance(encoded, str):
            return get_built_in_type(encoded)
        if (name := encoded["function"]) not in custom_types_by_name:
            raise ValueError(
                f"The network uses the custom function {name!r}: give load functions=[{name}]."
            )
        return _restore_declared_values(custom_types_by_name[name], encoded)

    def decode_group(saved_values: Json) -> GroupSpec:
        fields = get_attribute_values(GroupSpec, saved_values)
        fields["noise"] = NoiseKind(fields["noise"])
        for name in ("flags", "input_types"):
            fields[name] = tuple(fields[name])
        for name in ("output_types", "cost_types"):
            fields[name] = tuple(map(decode_type, fields[name]))
        for name in ("input_sources", "output_sources", "target_sources"):
            fields[name] = tuple(Source(group, Signal(signal)) for group, signal in fields[name])
        return GroupSpec(**fields)

    def decode_projection(saved_values: Json) -> ProjectionSpec:
        fields = get_attribute_values(ProjectionSpec, saved_values)
        return ProjectionSpec(**fields)._replace(pattern=Pattern(fields["pattern"]))

    fields = get_attribute_values(Architecture, data)
    fields["type"] = NetworkType(fields["type"])
    fields["groups"] = tuple(map(decode_group, fields["groups"]))
    fields["projections"] = tuple(map(decode_projection, fields["projections"]))
    return Architecture(**fields, **{name: data.get(name, False) for name in _OPTIONAL_FLAGS})


def _restore_declared_values(function: CustomFunction, saved: Json) -> CustomFunction:
    """A model keeps the defaults that it was saved with. Version 1 did not store them."""
    if isinstance(function, ErrorType):
        return function
    if (trainable := tuple(saved.get("trainable", ()))) != function.trainable:
        function = copy.replace(function, trainable=trainable)
    if "settings" not in saved:
        return function
    if saved["settings"].keys() != function.settings.keys():
        raise ValueError(
            f"The model was saved with the settings {saved['settings']} of {function.name!r}, "
            f"which now declares {dict(function.settings)}. Give `functions` a type that declares "
            "the saved names."
        )
    kind = OutputKind(saved["kind"]) if saved["kind"] else None
    restored = copy.replace(function, kind=kind, settings=frozendict(saved["settings"]))
    return function if restored == function else restored


def _validate_unique_names(architecture: Architecture) -> None:
    functions: dict[str, CustomFunction] = {}
    for group in architecture.groups:
        for function in filter(is_custom, group.output_types + group.errors):
            if functions.setdefault(function.name, function) != function:
                raise ValueError(
                    f"Two different functions are named {function.name!r}, so a file could not "
                    "distinguish them. Define each with its own name."
                )
