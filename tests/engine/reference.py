"""An unoptimized float64 simulator that runs one example, one tick and one group at a time.

It uses a model's resolved types, settings and weights, but none of lensjax's arithmetic. Every
weight, and optionally every input and output of every tick, has one complex-step direction.

A state is a dict. The key `name` holds a group's output, `(name, field)` holds its inputs, targets
or external inputs, `(name, "link_sum")` holds what its links delivered, and
`(name, field, stage_index)` holds the memory of one stage.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.engine import formulas

COMPLEX_STEP = 1e-40
_GROUP_SETTINGS = (
    *("gain", "ternary_shift", "clamp_strength", "dt_scale", "neighborhood", "min_output"),
    *("max_output", "init_output", "error_scale", "target_radius", "zero_error_radius"),
    *("output_cost_scale", "output_cost_peak", "train_group_crit", "test_group_crit"),
)


class TickRecord(NamedTuple):
    event: int  # -1 for the initial state of a continuous network.
    state: dict


class TickArguments(NamedTuple):
    assignments: dict  # The event's patterns and, on an example's first tick, the reset groups.
    tick_index: int
    in_grace_period: bool


class StoredTick(NamedTuple):
    start_state: dict
    arguments: TickArguments
    end_state: dict


@dataclass
class ExampleTrace:
    """The results of one example. `objective` has one complex value for each direction."""

    objective: np.ndarray
    ticks: list[TickRecord] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    cost: float = 0.0
    is_correct: bool = True


class ReferenceSimulation:
    """One pass of `model` over `examples`, with an `ExampleTrace` for each in `traces`.

    `training` selects the training criterion, enables a Boltzmann machine's positive phase, and
    differentiates the parameters. `differentiate_signals` differentiates inputs and outputs.
    `previous_batch` is a simulation whose final state and stored ticks this one continues from.
    """

    def __init__(
        self, model, examples, training=False, differentiate_signals=False, previous_batch=None
    ):
        self.model, self.architecture, self.training = model, model.architecture, training
        self.groups = [model.group(name) for name in model.group_sizes]
        self._assign_directions(differentiate_signals)
        self.params = {
            (kind, name): np.array(values, float)[None] + self._get_perturbation(kind, name)
            for kind, params_by_name in model.params.items()
            for name, values in params_by_name.items()
        }
        self.settings = {group.name: self._resolve_settings(group) for group in self.groups}
        is_boltzmann = self.architecture.type == "BOLTZMANN"
        run_example = self._run_boltzmann_events if is_boltzmann else self._run_events
        self.traces, self.state, self.reset_state = [], {}, {}
        for group in self.groups:
            self.state |= self._init_group_state(group)
            if group.has("RESET_ON_EXAMPLE"):
                self.reset_state |= self._init_group_state(group)
        # The earlier ticks that a STANDARD network's next error is propagated through.
        self.stored_ticks = deque(maxlen=self.architecture.backprop_ticks - 1)
        if previous_batch is not None:
            self.state = previous_batch.state
            self.stored_ticks.extend(previous_batch.stored_ticks)
        for example in examples:
            if not training:
                self.stored_ticks.clear()  # Recorded derivatives do not cross examples.
            trace = ExampleTrace(objective=np.zeros(self.direction_count, complex))
            self.state = _stop_gradient(run_example(example, self.state | self.reset_state, trace))
            self.traces.append(trace)

    def get_loss(self):
        return sum(trace.objective[0].real for trace in self.traces)

    def get_gradient(self, kind, name):
        objective = sum(trace.objective for trace in self.traces)
        gradient = objective[self.direction_indices[kind, name]].imag / COMPLEX_STEP
        return gradient * (not self._get_setting("frozen", name))

    def _assign_directions(self, differentiate_signals):
        """Give each differentiated value an index. Direction 0 is unperturbed."""
        shapes = {}
        if self.training:
            shapes |= {
                (kind, name): values.shape
                for kind, params_by_name in self.model.params.items()
                for name, values in params_by_name.items()
            }
        if differentiate_signals:
            shapes |= {
                (signal, group.name): (self.architecture.max_ticks, group.size)
                for signal in ("inputs", "outputs")
                for group in self.groups
            }
        self.direction_indices, self.direction_count = {}, 1
        for key, shape in shapes.items():
            offsets = np.arange(np.prod(shape)).reshape(shape)
            self.direction_indices[key] = self.direction_count + offsets
            self.direction_count += offsets.size

    def _get_perturbation(self, kind, name, index=...):
        if (kind, name) not in self.direction_indices:
            return 0j
        indices = self.direction_indices[kind, name][index]
        return 1j * COMPLEX_STEP * np.equal.outer(np.arange(self.direction_count), indices)

    def _get_setting(self, name, scope=None):
        return np.array(self.model.get(name, scope), float)

    def _resolve_settings(self, group):
        values = {name: self._get_setting(name, group.name) for name in _GROUP_SETTINGS}
        custom_names = [name for stage in group.output_types for name in dict(stage.settings)]
        return values | {
            "gain": self.params.get(("gains", group.name), values["gain"]),
            "gain_setting": values["gain"],
            "criterion": values["train_group_crit" if self.training else "test_group_crit"],
            "dt": values["dt_scale"] / self.architecture.ticks_per_interval,
            "alive": np.array(self.model.alive.get(group.name, np.ones(group.size, bool))),
            "extras": {name: self._get_setting(name, group.name) for name in custom_names},
            "num_columns": group.num_columns,
            "periodic_boundary": group.periodic_boundary,
        }

    def _init_group_state(self, group, y=None):
        name, settings = group.name, self.settings[group.name]
        y = (settings["init_output"] if y is None else y) * settings["alive"][None]
        state = {(name, "inputs", index): 0 * y for index in range(len(group.input_types))}
        state |= {(name, "outputs", index): y for index in range(len(group.output_types))}
        return state | {name: y, (name, "inputs"): 0 * y}

    def _get_event_patterns(self, example, event):
        patterns_by_signal = {"external_inputs": example.inputs, "targets": example.targets}
        return {
            (group.name, signal): (
                patterns[group.name][event].astype(float)
                if group.name in patterns
                else np.full(group.size, np.nan)
            )[None]
            for signal, patterns in patterns_by_signal.items()
            for group in self.groups
        }

    def _compute_net_input(self, group, state):
        input_type = group.link_input
        total = np.full((1, group.size), complex(input_type == "PRODUCT"))
        for key, links in self.model.links.items():
            source, target = key.partition("#")[0].split("->")
            if target != group.name or not input_type:
                continue
            weights, y = self.params["weights", key], state[source][:, :, None]
            if input_type == "PRODUCT":
                total = total * np.where(np.array(links), weights * y, 1).prod(1)
            else:
                terms = (weights - y) ** 2 if input_type == "DISTANCE" else weights * y
                total = total + (np.array(links) * terms).sum(1)
        return total

    def _compute_link_sum(self, group, state, tick_index, stored_state):
        """Return the net input, with the derivative that the backward pass assigns to it."""
        x = self._compute_net_input(group, state)
        if stored_state is not None:  # The weights may have changed since the tick ran.
            return formulas.pass_derivative_through(x, stored_state[group.name, "link_sum"])
        architecture = self.architecture
        if architecture.lens_compatible and architecture.type == "CONTINUOUS" and tick_index == 0:
            history = {g.name: state[g.name] * g.has("USE_OUTPUT_HIST") for g in self.groups}
            return formulas.pass_derivative_through(self._compute_net_input(group, history), x)
        return x

    def _is_fully_clamped(self, group, state):
        """As in LENS, a lesioned unit needs no external input."""
        external_inputs = state[group.name, "external_inputs"][0]
        alive = self.settings[group.name]["alive"]
        return group.has("HARD_CLAMP") and not np.isnan(external_inputs[alive]).any()

    def _run_tick(self, state, arguments, gain_overrides=frozendict(), stored_state=None):
        """Return the next state, and the objective term that trains Kohonen maps.

        `stored_state` is the result of an earlier run of this tick, whose values are reproduced.
        """
        assignments, tick_index, in_grace_period = arguments
        state, kohonen_terms = state | assignments, []

        def read_source(source):
            return state[source.group if source.signal == "outputs" else tuple(source)]

        def apply_stages(group, signal, stages, sources, x):
            context, sources = SimpleNamespace(**self.settings[group.name]), iter(sources)
            if group.name in gain_overrides:
                context.gain = context.gain_setting = gain_overrides[group.name]
            context.final_output, is_memory = state[group.name], False
            context.external_input = state[group.name, "external_inputs"]
            context.target, context.in_grace_period = state[group.name, "targets"], in_grace_period
            for stage_index, stage in enumerate(stages):
                name = getattr(stage, "name", stage)
                if name in ("DOT_PRODUCT", "IN_BOLTZ", "DISTANCE", "PRODUCT"):
                    continue
                if name == "IN_COPY" or "source" in getattr(stage, "needs", ()):
                    context.source = read_source(next(sources))
                if name == "KOHONEN":
                    mask = formulas.compute_neighborhood_mask(context, x)
                    kohonen_terms.append(1j * (mask * x.imag).sum(-1))
                context.previous = state[group.name, signal, stage_index]
                formula = formulas.STAGES.get(name) or stage.formula
                x = formula(context, x * context.alive) * context.alive
                state[group.name, signal, stage_index], is_memory = x, True
                if self.architecture.lens_compatible and name in ("IN_INTEGR", "OUT_INTEGR"):
                    x, is_memory = formulas.delay_derivative(context, x) * context.alive, False
            perturbation = self._get_perturbation(signal, group.name, tick_index) * context.alive
            if is_memory:  # The signal and its last stage's memory are one variable.
                memory_key = group.name, signal, len(stages) - 1
                state[memory_key] = state[memory_key] + perturbation
            return x * context.alive + perturbation

        def update_input(group):
            x = self._compute_link_sum(group, state, tick_index, stored_state)
            state[group.name, "link_sum"], stages = x, group.input_types
            if self._is_fully_clamped(group, state):
                x, stages = 0 * x, ()
            x = apply_stages(group, "inputs", stages, group.input_sources, x)
            state[group.name, "inputs"] = x

        def update_output(group):
            x = state[group.name, "inputs"] * (group.output_types[0].kind in ("basic", None))
            y = apply_stages(group, "outputs", group.output_types, group.output_sources, x)
            state[group.name] = y

        def update_target(group):
            for source in group.target_sources:
                state[group.name, "targets"] = read_source(source)[:1].real

        updates = (update_input, update_output, update_target)
        if self.architecture.type in ("CONTINUOUS", "BOLTZMANN"):
            steps = [(update, group) for update in updates for group in self.groups]
        else:
            steps = [(update, group) for group in self.groups for update in updates]
        for update, group in steps:
            update(group)
        return state, sum(kohonen_terms)

    def _run_truncated_tick(self, start_state, arguments):
        """Run a STANDARD tick after replaying the stored ticks, which truncates its derivative."""
        start_state = _stop_gradient(start_state)
        state = self.stored_ticks[0].start_state if self.stored_ticks else start_state
        for stored in self.stored_ticks:
            state, _ = self._run_tick(state, stored.arguments, stored_state=stored.end_state)
        state, kohonen_term = self._run_tick(state, arguments)
        self.stored_ticks.append(StoredTick(start_state, arguments, _stop_gradient(state)))
        return state, kohonen_term

    def _accumulate_loss_terms(self, example, state, trace):
        """Add one tick's errors and cost to `trace`, and return that tick's objective."""
        objective, ticks_per_interval = 0, self.architecture.ticks_per_interval
        frequency = example.frequency if self._get_setting("pseudo_example_freq") else 1
        cost_strength = self._get_setting("output_cost_strength")
        for group in self.groups:
            settings, y = SimpleNamespace(**self.settings[group.name]), state[group.name]
            target = state[group.name, "targets"][0]
            has_target = settings.alive & ~np.isnan(target)
            for error_type in group.errors if has_target.any() else ():
                adjusted_target = formulas.adjust_target(settings, y[0].real, target)
                formula = self._get_error_formula(group, error_type)
                error = formula(y[:, has_target], adjusted_target[None, has_target])
                scale = settings.error_scale
                scale = scale[has_target] if scale.ndim else scale
                error = (error.reshape(len(y), -1) * scale).sum(-1) * frequency
                trace.errors[group.name] += error[0].real / ticks_per_interval
                objective = objective + error
            for cost_type in group.costs:
                unit_costs = formulas.COSTS[cost_type](settings, y) * settings.output_cost_scale
                cost = (unit_costs * settings.alive).sum(-1)
                trace.cost += cost[0].real / ticks_per_interval
                cost = cost / 2 if cost_type == "COSINE_COST" else cost
                objective = objective + cost * cost_strength / ticks_per_interval
        return objective

    def _get_error_formula(self, group, error_type):
        types = group.output_types[-1].name, error_type.name
        if self.architecture.lens_compatible and types == ("LOGISTIC", "CROSS_ENTROPY"):
            return formulas.compute_clipped_cross_entropy
        return formulas.ERRORS.get(error_type.name, error_type.formula)

    def _is_at_criterion(self, state):
        results = []
        for group in filter(lambda group: group.criterion, self.groups):
            settings, target = self.settings[group.name], state[group.name, "targets"][0]
            has_target = settings["alive"] & ~np.isnan(target)
            y, threshold = state[group.name][0, has_target].real, settings["criterion"]
            results.append(
                formulas.is_criterion_met(group.criterion, y, target[has_target], threshold)
            )
        return bool(results) and all(results)

    def _run_events(self, example, state, trace):
        architecture = self.architecture
        run_tick = self._run_truncated_tick if architecture.type == "STANDARD" else self._run_tick
        tick_count, objective_scale = 0, 1
        if architecture.type == "CONTINUOUS":
            objective_scale = 1 / architecture.ticks_per_interval
            inputs = {(group.name, "inputs"): np.zeros((1, group.size)) for group in self.groups}
            initial_state = state | inputs | self._get_event_patterns(example, 0)
            trace.ticks.append(TickRecord(-1, initial_state))
        for event, (max_time, min_time, grace_time) in enumerate(_get_event_times(example)):
            patterns = self._get_event_patterns(example, event)
            event_ticks, has_ended = 0, tick_count == architecture.max_ticks
            while not has_ended:
                in_grace_period = event_ticks / architecture.ticks_per_interval < grace_time
                assignments = patterns if tick_count else patterns | self.reset_state
                arguments = TickArguments(assignments, tick_count, in_grace_period)
                state, objective = run_tick(state, arguments)
                event_ticks, tick_count = event_ticks + 1, tick_count + 1
                if not in_grace_period:
                    objective = objective + self._accumulate_loss_terms(example, state, trace)
                trace.objective += objective * objective_scale
                trace.ticks.append(TickRecord(event, state))
                time = event_ticks / architecture.ticks_per_interval
                is_at_criterion = self._is_at_criterion(state)
                has_ended = time >= max_time or (time >= min_time and is_at_criterion)
                has_ended |= tick_count == architecture.max_ticks
                trace.is_correct &= is_at_criterion or not has_ended
        return state

    def _run_boltzmann_events(self, example, state, trace):
        trace.is_correct = False
        for event, (max_time, min_time, grace_time) in enumerate(_get_event_times(example)):
            if len(trace.ticks) == self.architecture.max_ticks:
                break
            state = state | self._get_event_patterns(example, event)
            for group in self.groups:
                y = self._get_setting("init_output", group.name)
                if self.training or self.architecture.lens_compatible:
                    y = formulas.replace_nan(state[group.name, "targets"], y)
                y = formulas.replace_nan(state[group.name, "external_inputs"], y)
                state |= self._init_group_state(group, y)
            if self.training:
                state = self._run_phase(state, trace, event, min_time, grace_time, is_positive=True)
            if len(trace.ticks) == self.architecture.max_ticks:
                break
            positive_state, state = state, dict(state)
            for group in filter(lambda group: group.has("RESET_ON_EXAMPLE"), self.groups):
                settings, y = self.settings[group.name], state[group.name]
                decay = settings["clamp_strength"] * np.isnan(state[group.name, "external_inputs"])
                state |= self._init_group_state(group, y + decay * (settings["init_output"] - y))
            trace.ticks.append(TickRecord(event, state))
            negative_time = round(max_time - grace_time, 6)
            state = self._run_phase(state, trace, event, min_time, negative_time, is_positive=False)
            trace.objective += self._accumulate_loss_terms(example, state, trace).real
            for sign, final_state in ((1, state), (-1, positive_state)):
                for group in self.groups:
                    harmony = self._compute_net_input(group, final_state) * final_state[group.name]
                    trace.objective += sign * 1j * harmony.sum(-1).imag
        return state

    def _run_phase(self, state, trace, event, min_time, max_time, *, is_positive):
        ticks_per_interval, phase_ticks = self.architecture.ticks_per_interval, 0
        init_gain, final_gain = self._get_setting("init_gain"), self._get_setting("final_gain")
        half_life = self._get_setting("anneal_time") * ticks_per_interval
        # A per-group gain disables annealing. No test sets one to the default of 1.
        annealed_names = [
            name for name, settings in self.settings.items() if np.all(settings["gain"] == 1)
        ]
        boltzmann_names = [group.name for group in self.groups if group.has("OUT_BOLTZ")]
        arguments = TickArguments({}, 0, in_grace_period=is_positive)
        while len(trace.ticks) < self.architecture.max_ticks:
            gain = final_gain + (init_gain - final_gain) * 0.5 ** (phase_ticks / half_life)
            gain_overrides = dict.fromkeys(annealed_names, gain)
            previous_state, phase_ticks = state, phase_ticks + 1
            state = _stop_gradient(self._run_tick(state, arguments, gain_overrides)[0])
            trace.ticks.append(TickRecord(event, state))
            has_settled = all(
                np.all(abs(state[name] - previous_state[name]) <= self.settings[name]["criterion"])
                for name in boltzmann_names
            )
            time = phase_ticks / ticks_per_interval
            if time >= min_time and (time >= max_time or has_settled):
                break
        return state


def _get_event_times(example):
    times = np.array([example.max_time, example.min_time, example.grace_time], float)
    return times.T.round(6)


def _stop_gradient(state):
    return {key: values[:1].real for key, values in state.items()}
