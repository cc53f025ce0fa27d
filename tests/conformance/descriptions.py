"""Build networks from the JSON descriptions of the recorded cases and the published models."""

import json
import re
import warnings

import jax
import numpy as np

import lensjax as lj

OPTIMIZER_SETTINGS = ("learning_rate", "momentum", "weight_decay")


def to_snake_case(name):
    return re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", name)


def convert_settings(lens_settings):
    settings = {to_snake_case(name): value for name, value in lens_settings.items()}
    if "neighborhood" in settings:
        # The LENS program squares this setting, although its manual does not.
        settings["neighborhood"] = settings["neighborhood"] ** 2
    return settings


def build_network(description):
    network_fields = dict(description["network"])
    network_settings = network_fields.pop("settings")
    groups = [
        lj.Group(
            group["name"],
            group["size"],
            group["declared"],
            **convert_settings(group.get("settings", {})),
        )
        for group in description["groups"]
    ]
    for group in groups:
        if "KOHONEN" in group.types:
            group.settings.setdefault("neighborhood", network_settings.get("neighborhood", 4) ** 2)
    projections = [
        lj.connect(**convert_settings(projection))
        for projection in description.get("projections", [])
    ]
    projections += [lj.elman_connect(*pair) for pair in description.get("elman", [])]
    projections += [
        lj.copy_connect(source, target, to_snake_case(field))
        for source, target, field in description.get("copy", [])
    ]
    settings = {
        name: value
        for name, value in convert_settings(network_fields | network_settings).items()
        if name not in OPTIMIZER_SETTINGS
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no effect")  # LENS scripts have unused settings.
        return lj.Network(groups, projections, **settings)


def build_optimizer(description):
    algorithm = to_snake_case(description["training"]["algorithm"])
    settings = convert_settings(description["network"]["settings"])
    if algorithm == "steepest":
        settings.pop("momentum", None)
    hyperparameters = {name: settings[name] for name in OPTIMIZER_SETTINGS if name in settings}
    return getattr(lj, algorithm)(**hyperparameters)


def build_case_model(case):
    """Build the model of a case, whose weights define its projections, including the biases."""
    bias_keys = [
        f"bias->{group['name']}"
        for group in case["groups"]
        if "BIASED" in group["resolved"]["flags"]
    ]
    weights = {key: np.array(matrix, float) for key, matrix in case["weights"].items()}
    projections = [
        dict(zip(("source", "target"), key.split("->"), strict=True), weights=matrix)
        for key, matrix in weights.items()
        if key not in bias_keys
    ]
    model = build_network(case | {"projections": projections}).init(jax.random.key(0))
    biases = {key: np.nan_to_num(weights[key]).astype(np.float32) for key in bias_keys}
    model = model.replace(weights=biases)
    for key in bias_keys:
        if np.isnan(weights[key]).any():
            model = lj.lesion_links(model, key, links=np.isnan(weights[key]))
    return lj.freeze(model, case["frozen"]) if case["frozen"] else model


def load_published_model(reference, name):
    """Return a published model's description, network and examples."""
    description = json.loads((reference / "lens" / "models" / f"{name}.json").read_text())
    network = build_network(description)
    examples = lj.read_examples(reference / "data" / description["examples"], network)
    return description, network, examples.with_default_timing(**description.get("timing", {}))
