"""Translation of a workload to a LENS script, and its timing on an installed LENS."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

import lensjax as lj
from benchmarks.workloads import Description, Workload
from tests.conformance.descriptions import build_optimizer

type ScriptOutput = dict[str, list[float]]
"""The values that a script prints on lines such as `=name 1.5`, by name."""

# As in the lensjax benchmark, each call of train starts from the same weights. The update count is
# scaled so that a call lasts about one second.
_TIMING_SCRIPT = """
proc timeUpdates {updates} {
  resetNet; loadWeights {%(weights_path)s}; resetExampleSets *
  set start [clock microseconds]
  train $updates -report 1000000000
  return [expr {[clock microseconds] - $start}]
}
set updates 1
while {[set elapsed [timeUpdates $updates]] < 250000} {set updates [expr {$updates * 3}]}
set updates [expr {max(round(1e6 * $updates / $elapsed), 2)}]
for {set repeat 0} {$repeat < 3} {incr repeat} {
  puts "=microseconds [expr {1.0 * [timeUpdates $updates] / [getObject totalUpdates]}]"
}
exit
"""


def run_script(command: str, script: str, directory: Path) -> ScriptOutput:
    """Write `script` to `directory`, run it with the LENS `command`, and parse its output."""
    script_path = directory / "script.tcl"
    script_path.write_text(script)
    arguments = [*shlex.split(command), "-batch", str(script_path)]
    process = subprocess.run(
        arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
    )
    output: ScriptOutput = {}
    for name, value in re.findall(r"^=(\w+) (\S+)$", process.stdout, re.MULTILINE):
        output.setdefault(name, []).append(float(value))
    if "microseconds" not in output:
        log_tail = (process.stdout + process.stderr)[-2000:]
        raise RuntimeError(f"The LENS command {command!r} printed no timing:\n{log_tail}")
    return output


def measure_update_seconds(commands: Sequence[str], workload: Workload) -> float:
    """Return the duration of one update on the fastest of the LENS `commands`.

    Each must reproduce lensjax's outputs and first error from the same weights, without noise.
    """
    description, key = workload.description, jax.random.key(0)
    overrides = {"noiseRange": 0} if "noiseRange" in description["network"]["settings"] else {}
    model = workload.build_network(lens_compatible=True, **overrides).init(key)
    group_name, group_size = description["groups"][-1]["name"], description["groups"][-1]["size"]
    optimizer = build_optimizer(description)
    run = lj.train(
        model, workload.examples, optimizer, updates=1, batch_size=workload.batch_size, key=key
    )
    result = lj.evaluate(model, workload.examples[:1], record=group_name, key=key)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        examples_path, weights_path = directory / "examples.bex", directory / "initial.wt"
        lj.write_examples(examples_path, workload.examples)
        lj.write_weights(weights_path, model)
        lines = [
            *_generate_network_commands(description, model),
            f"loadExamples {{{examples_path}}} -s training",
            f"loadWeights {{{weights_path}}}",
            f"setObject batchSize {workload.batch_size or 0}",
            "set noise [getObject noiseRange]; setObject noiseRange 0",
            "doExample 0 -test",
            *(
                f'puts "=output [getObject {group_name}:{unit_index}.output]"'
                for unit_index in range(group_size)
            ),
            f"train 1 -algorithm {description['training']['algorithm']}",
            'puts "=error [getObject error]"; setObject noiseRange $noise',
            _TIMING_SCRIPT % {"weights_path": weights_path},
        ]
        script_outputs = [run_script(command, "\n".join(lines), directory) for command in commands]
    for expected in script_outputs:
        np.testing.assert_allclose(
            run.history["error"], expected["error"], rtol=1e-3, err_msg="error"
        )
        np.testing.assert_allclose(result.outputs[group_name][0], expected["output"], atol=1e-4)
    return get_min_seconds(script_outputs)


def get_min_seconds(script_outputs: Sequence[ScriptOutput]) -> float:
    """Return the minimum of all printed timings."""
    return min(min(output["microseconds"]) for output in script_outputs) / 1e6


def _generate_network_commands(description: Description, model: lj.Model) -> Iterator[str]:
    network = description["network"]
    network_type = "" if network["type"] == "STANDARD" else network["type"]
    yield f"addNet net -i {network['intervals']} -t {network['ticksPerInterval']} {network_type}"
    for name, value in network["settings"].items():
        yield f"setObject {name} {value}"
    for group in description["groups"]:
        yield f"addGroup {group['name']} {group['size']} {' '.join(group['declared'])}"
        for name, value in group.get("settings", {}).items():
            yield f"setObject {group['name']}.{name} {value}"
    for source, context in description.get("elman", []):
        yield f"elmanConnect {source} {context}"
    for projection_index, projection in enumerate(description["projections"]):
        source, target = projection["source"], projection["target"]
        link_type = f"links{projection_index}"
        link_mask = np.asarray(model.links[f"{source}->{target}"])
        if link_mask.all():
            yield f"connectGroups {source} {target} -type {link_type}"
        else:
            for receiver, sender in np.argwhere(link_mask.T):
                yield f"connectUnits {source}:{sender} {target}:{receiver} -type {link_type}"
        if model.get("frozen", f"{source}->{target}") and link_mask.any():
            yield f"freezeWeights -type {link_type}"
