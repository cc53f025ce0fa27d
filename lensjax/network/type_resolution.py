"""LENS's rules for adding default types to a group, and validation of the result."""

from lensjax.network.architecture import GroupSpec
from lensjax.network.costs import COSTS, CRITERIA
from lensjax.network.description import Group
from lensjax.network.error_types import BUILT_IN_ERRORS, ErrorType
from lensjax.network.input_types import BASIC_INPUTS, INPUT_STAGES, LinkInput
from lensjax.outputs.output_type import BUILT_IN_TYPES, OutputKind, OutputType
from lensjax.outputs.pipeline import pipeline, to_output_type
from lensjax.utils.types import NetworkType
from lensjax.utils.validation import match_option

type GroupType = str | OutputType | ErrorType

_FLAGS = (
    *("INPUT", "OUTPUT", "ELMAN", "BIASED", "RESET_ON_EXAMPLE", "WRITE_OUTPUTS", "ADAPTIVE_GAIN"),
    *CRITERIA,
)
_INPUT_TYPES = (*map(str, LinkInput), *INPUT_STAGES)
_COST_TYPES = (*COSTS, "TARGET_COPY")
_IGNORED_TYPES = tuple(
    f"USE_{signal}_HIST" for signal in ("INPUT", "OUTPUT", "TARGET", "OUT_DERIV", "IN_DERIV")
)
_UNSUPPORTED_TYPES = ("DELTA_COST", "EXT_INPUT_NOISE", "DERIV_NOISE")
_TYPE_NAMES = (
    *(*_FLAGS, *_INPUT_TYPES, *BUILT_IN_TYPES),
    *(*BUILT_IN_ERRORS, *_COST_TYPES, *_IGNORED_TYPES),
)
TYPES_WITH_GAIN = ("LOGISTIC", "TANH", "TERNARY", "GAUSSIAN")


def resolve_types(group: Group, network_type: NetworkType, lens_compatible: bool) -> GroupSpec:
    """Add the default types to a group's unsigned types, then apply `+NAME` and `-NAME`."""
    signed_types = [_parse_type(declared) for declared in group.types]
    types = _add_default_types([type_ for sign, type_ in signed_types if not sign], network_type)
    for sign, type_ in signed_types:
        if sign == "+":
            types.append(type_)
        elif sign == "-":
            types = [other for other in types if other != type_]
    # In LENS, the history decides whether the backward pass can read tick 0's outputs.
    reads_history = lens_compatible and network_type.has_initial_tick
    flags = (*_FLAGS, "USE_OUTPUT_HIST") if reads_history else _FLAGS
    spec = GroupSpec(
        name=group.name,
        size=group.size,
        flags=tuple(flag for flag in flags if flag in types),
        input_types=tuple(str(type_) for type_ in types if type_ in _INPUT_TYPES),
        output_types=pipeline([type_ for type_ in types if isinstance(type_, OutputType)]).stages,
        cost_types=tuple(
            type_
            for type_ in types
            if isinstance(type_, ErrorType) or (isinstance(type_, str) and type_ in _COST_TYPES)
        ),
    )
    _validate_types(spec, network_type)
    return spec


def has_basic_output(output_types: tuple[OutputType, ...]) -> bool:
    """Return whether the first stage reads the net input. A custom type without a kind does."""
    return bool(output_types) and output_types[0].kind in (OutputKind.BASIC, None)


def get_built_in_type(name: str) -> GroupType:
    """Return the function of a built-in output or error type, and any other type's name."""
    return BUILT_IN_TYPES.get(name) or BUILT_IN_ERRORS.get(name) or name


def _parse_type(declared: object) -> tuple[str, GroupType]:
    """Return the sign ("+", "-" or "") and the type."""
    if not isinstance(declared, str):
        type_ = declared if isinstance(declared, ErrorType) else to_output_type(declared)
        if type_.name in _TYPE_NAMES and type_ != get_built_in_type(type_.name):
            raise ValueError(f"{type_.name} is one of LENS's types: give yours another name.")
        return "", type_
    sign, name = (declared[0], declared[1:]) if declared[0] in "+-" else ("", declared)
    if name.upper() in _UNSUPPORTED_TYPES:
        raise ValueError(f"lensjax does not support {name.upper()}. Remove it.")
    return sign, get_built_in_type(match_option("type", name, _TYPE_NAMES))


def _add_default_types(types: list[GroupType], network_type: NetworkType) -> list[GroupType]:
    names = {type_ if isinstance(type_, str) else type_.name for type_ in types}
    output_types = tuple(type_ for type_ in types if isinstance(type_, OutputType))
    # LENS's term for a group that has no incoming links by default.
    is_special = bool(names & {"INPUT", "ELMAN"}) and "OUTPUT" not in names
    prepended, appended = ["RESET_ON_EXAMPLE"], []
    if not is_special:
        prepended.append("BIASED")
        if names.isdisjoint(BASIC_INPUTS):
            prepended.append("IN_BOLTZ" if network_type.has_phases else "DOT_PRODUCT")
    only_modifies = all(type_.kind in (OutputKind.MODIFYING, None) for type_ in output_types)
    if only_modifies and not has_basic_output(output_types):
        if is_special and "INPUT" in names and "SOFT_CLAMP" not in names:
            prepended.append("HARD_CLAMP")
        elif is_special and "ELMAN" in names:
            prepended.append("ELMAN_CLAMP")
        else:
            prepended.append("OUT_BOLTZ" if network_type.has_phases else "LOGISTIC")
    if network_type is NetworkType.CONTINUOUS:
        is_exempt = is_special and ("INPUT" not in names or "HARD_CLAMP" in {*names, *prepended})
        if not is_exempt and names.isdisjoint({"IN_INTEGR", "OUT_INTEGR", "INTERACT_INTEGR"}):
            appended.append("OUT_INTEGR")
        if "OUTPUT" in names and names.isdisjoint(CRITERIA):
            appended.append("STANDARD_CRIT")
    if "OUTPUT" in names:
        appended.append("WRITE_OUTPUTS")
        if "KOHONEN" not in names and not any(isinstance(type_, ErrorType) for type_ in types):
            default_error = "SUM_SQUARED" if "LINEAR" in names else "CROSS_ENTROPY"
            appended.append("DIVERGENCE" if "SOFT_MAX" in names else default_error)
    return [*map(get_built_in_type, prepended), *types, *map(get_built_in_type, appended)]


def _validate_types(spec: GroupSpec, network_type: NetworkType) -> None:
    if any(name in BASIC_INPUTS for name in spec.input_types[1:]):
        raise ValueError(
            f"Of {', '.join(BASIC_INPUTS)} a group has one at most, before its other input "
            f"types, got {' '.join(spec.input_types)}."
        )
    if all(map(spec.has, CRITERIA)):
        raise ValueError(f"Keep one of {' and '.join(CRITERIA)}.")
    if spec.has("ADAPTIVE_GAIN") and not (spec.has(*TYPES_WITH_GAIN) or spec.has_custom_types):
        raise ValueError(f"ADAPTIVE_GAIN needs one of {', '.join(TYPES_WITH_GAIN)}.")
    if spec.has("TARGET_COPY") and network_type.has_phases:
        raise ValueError("A Boltzmann machine clamps its targets first, so it cannot TARGET_COPY.")
    if spec.errors and not spec.has("OUTPUT", "TARGET_COPY"):
        raise ValueError(f"{spec.errors[0].name} needs targets: add OUTPUT or TARGET_COPY.")
