"""LENS, the network simulator of cognitive science, as a pure-functional JAX library."""

from lensjax import metrics, polarity
from lensjax.examples.arrays import OneHot
from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Example, Examples
from lensjax.examples.sampling import batch_indices
from lensjax.formats.examples import read_examples, write_examples
from lensjax.formats.files import FileError
from lensjax.formats.outputs import ExampleOutputs, read_outputs, write_outputs
from lensjax.formats.weights import read_weights, write_weights
from lensjax.network.description import Group, connect, copy_connect, elman_connect
from lensjax.network.error_types import error_type
from lensjax.network.link_selection import select_links
from lensjax.network.model import Model
from lensjax.network.network import Network
from lensjax.optimizers import (
    LinkSettings,
    delta_bar_delta,
    dougs_momentum,
    momentum,
    steepest,
)
from lensjax.outputs.basic import (
    exponential,
    gaussian,
    interact_integr,
    kohonen,
    linear,
    logistic,
    out_boltz,
    out_copy,
    soft_max,
    tanh,
    ternary,
)
from lensjax.outputs.clamping import bias_clamp, elman_clamp, hard_clamp, weak_clamp
from lensjax.outputs.modifying import out_cropped, out_integr, out_norm, out_winner
from lensjax.outputs.noise import out_deriv_noise, out_noise
from lensjax.outputs.output_type import output_type
from lensjax.outputs.pipeline import Pipeline, pipeline
from lensjax.outputs.state import GroupState
from lensjax.training.ensembles import ensemble, stack_models
from lensjax.training.evaluation import evaluate
from lensjax.training.lesions import (
    add_weight_noise,
    freeze,
    lesion_links,
    lesion_units,
    randomize_weights,
    thaw,
)
from lensjax.training.loss import loss
from lensjax.training.network_state import NetworkState
from lensjax.training.result import Result
from lensjax.training.run import Run
from lensjax.training.serialization import load, save
from lensjax.training.ticks import init_network_state, run_tick
from lensjax.training.train import train
from lensjax.training.train_step import TrainState, init_train_state, train_step
from lensjax.training.transfer import transfer_state

__all__ = [
    "Batch",
    "Example",
    "ExampleOutputs",
    "Examples",
    "FileError",
    "Group",
    "GroupState",
    "LinkSettings",
    "Model",
    "Network",
    "NetworkState",
    "OneHot",
    "Pipeline",
    "Result",
    "Run",
    "TrainState",
    "add_weight_noise",
    "batch_indices",
    "bias_clamp",
    "connect",
    "copy_connect",
    "delta_bar_delta",
    "dougs_momentum",
    "elman_clamp",
    "elman_connect",
    "ensemble",
    "error_type",
    "evaluate",
    "exponential",
    "freeze",
    "gaussian",
    "hard_clamp",
    "init_network_state",
    "init_train_state",
    "interact_integr",
    "kohonen",
    "lesion_links",
    "lesion_units",
    "linear",
    "load",
    "logistic",
    "loss",
    "metrics",
    "momentum",
    "out_boltz",
    "out_copy",
    "out_cropped",
    "out_deriv_noise",
    "out_integr",
    "out_noise",
    "out_norm",
    "out_winner",
    "output_type",
    "pipeline",
    "polarity",
    "randomize_weights",
    "read_examples",
    "read_outputs",
    "read_weights",
    "run_tick",
    "save",
    "select_links",
    "soft_max",
    "stack_models",
    "steepest",
    "tanh",
    "ternary",
    "thaw",
    "train",
    "train_step",
    "transfer_state",
    "weak_clamp",
    "write_examples",
    "write_outputs",
    "write_weights",
]
