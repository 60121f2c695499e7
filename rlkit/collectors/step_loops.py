"""The compiled steps of a runner on a CPU, as loops over arrays.

The steps of a native env are one native call. Around a simulator, one call takes its arrays through
the transforms and the policy, into the batch and up to the next action. A tape is an array with a
row for each step.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import nn

from rlkit._tensordicts import Leaves
from rlkit.envs.arrays import ArrayStepper, any_true
from rlkit.envs.contract import take_action
from rlkit.envs.layout import DONE, IS_INIT
from rlkit.envs.rollout import check_same_keys, next_root
from rlkit.envs.stepper import Stepper
from rlkit.graphs import Graph
from rlkit.graphs.introspection import is_stock
from rlkit.graphs.loops import Call, Loop, Part, Tapes, every_turn, most_turns, tape
from rlkit.graphs.program import Program

SENT, OUTCOME, ROOT = "<sent>", "<outcome>", "<root>"  # Prefixes within a stage's results.


def make_loop(env: Stepper, graphs: dict[str, Graph], root: Leaves) -> "StepLoop | None":
    """A loop over the programs that `graphs` have for this root, if they have any that can loop."""
    source = env.source
    kind: type[StepLoop]
    if env.native:
        kind, inputs = NativeLoop, {"whole_step": root}
    elif isinstance(source, ArrayStepper) and source.on_cpu:
        kind, inputs = SimulatorLoop, {"act": root}
        inputs |= {} if source is env else {"observe": source.read_outcome()}
    else:
        return None
    found = []
    for name, leaves in inputs.items():
        state, programs = graphs[name].programs(leaves)
        if not (fitting := [each for each in programs if each.gather(state, leaves)]):
            return None
        found.append((graphs[name], fitting[0]))
    turns = most_turns(*(program for _, program in found))
    return kind(env, root, Loop(turns), *found) if turns else None


def is_steady(graph: Graph) -> bool:
    """Whether no Python value that a graph reads can change within a batch.

    Simulators and resets run between graphs. Only a user's code could read what they change.
    """
    roots = (part for part in graph.watch if type(part) is not dict)
    return all(isinstance(root, nn.Module) and all(map(is_stock, root.modules())) for root in roots)


class Stage:
    """The program of a graph between tapes, and whether it is known to be the right one still."""

    def __init__(self, graph: Graph, call: Call) -> None:
        self.graph, self.call = graph, call
        self.state: Any = None
        self.steady = self.verified = False

    def verify(self) -> bool:
        """Whether the graph would choose this program. A steady one is asked once a batch."""
        if not (self.verified and self.steady):
            state, programs = self.graph.programs(self.call.inputs)
            self.verified = self.call.program in programs
            if self.verified:
                if state is not self.state:
                    self.state, self.steady = state, is_steady(self.graph)
                self.call.own(state)
        return self.verified

    def bind(self) -> bool:
        """Take the addresses of the tensors. Verify first, since that may replace some."""
        return self.call.bind(self.state)


class StepLoop(ABC):
    """Steps that read the root from tapes and write a batch to tapes.

    Attributes:
        columns: The tape of each leaf of a batch.
        stages: The first is the one that reads the root.
        outdated: Whether a stage has had to run another program than its own.
        settled: Whether all stages are verified and steady, so that a turn need only bind them.
    """

    columns: Tapes
    stages: list[Stage]

    def __init__(self, env: Stepper, root: Leaves, loop: Loop, *_: tuple[Graph, Program]) -> None:
        self.env, self.turns = env, loop.turns
        self.outdated = self.settled = False
        self.kinds = _kinds(root)
        self.root = {path: tape(value, loop.turns + 1) for path, value in root.items()}
        self.memory = {p: rows for p, rows in self.root.items() if p not in env.flat.root}
        self.time_last: dict[int, Tapes] = {}  # Views of the columns, by their length.

    @abstractmethod
    def play(self, steps: int) -> None:
        """Fill that many rows of the columns, and the next of the root."""

    def fits(self, root: Leaves) -> bool:
        """Whether it can start from this root, after other code has run. Ask before each `take`."""
        self._forget_checks()
        first = self.stages[0]
        return not self.outdated and _kinds(root) == self.kinds and first.verify() and first.bind()

    def _forget_checks(self) -> None:
        """Other code has run, which may have changed what the stages read."""
        self.settled = False
        for stage in self.stages:
            stage.verified = False

    def take(self, root: Leaves, most: int) -> tuple[Leaves, Leaves]:
        """Up to `most` steps from `root` on as the leaves of a batch, and the policy's memory."""
        steps = min(most, self.turns)
        for path, value in root.items():
            self.root[path][0] = value.numpy()
        self.play(steps)
        for stage in self.stages:
            stage.graph.calls += steps
        self.env.current[IS_INIT] = torch.from_numpy(self.root[IS_INIT][steps].copy())
        if steps not in self.time_last:
            rank = len(self.env.batch_size)
            self.time_last[steps] = {
                path: np.moveaxis(rows[:steps], 0, rank) for path, rows in self.columns.items()
            }
        chunk = {
            path: torch.from_numpy(rows.copy()) for path, rows in self.time_last[steps].items()
        }
        return chunk, _read(self.memory, steps)


class NativeLoop(StepLoop):
    """The steps of a tensor-native env."""

    def __init__(self, env: Stepper, root: Leaves, loop: Loop, step: tuple[Graph, Program]) -> None:
        super().__init__(env, root, loop)
        following = {(ROOT, *path): rows[1:] for path, rows in self.root.items()}
        call = Call(loop, step[1], self.root, following)
        self.stages, self.turn = [Stage(step[0], call)], call + loop.next_turn
        self.columns = {p: rows for p, rows in call.outputs.items() if p[0] not in (OUTCOME, ROOT)}
        self.columns |= {("next", *p[1:]): t for p, t in call.outputs.items() if p[0] == OUTCOME}

    def play(self, steps: int) -> None:
        self.stages[0].call.draw(0, steps)
        self.turn.run(0, steps)
        self.env.raise_faults()


class SimulatorLoop(StepLoop):
    """The steps of a simulator, with `act` before each and, under transforms, `observe` after."""

    def __init__(
        self,
        env: Stepper,
        root: Leaves,
        loop: Loop,
        act: tuple[Graph, Program],
        observe: tuple[Graph, Program] | None = None,
    ) -> None:
        super().__init__(env, root, loop)
        source = env.source
        assert isinstance(source, ArrayStepper)
        self.source, self.arrays = source, source.simulator.arrays
        self.act = Stage(act[0], Call(loop, act[1], self.root, {}))
        outputs = self.act.call.outputs
        row = {path: rows for path, rows in outputs.items() if path[0] != SENT}
        sent = row | {path[1:]: rows for path, rows in outputs.items() if path[0] == SENT}
        for path, spec in source.flat.actions.items():
            take_action(_read(sent, 0), path, spec, env.batch_size)
        self.actions = [
            {path: sent[path][turn, ...] for path in source.flat.actions}
            for turn in range(loop.turns)
        ]

        raw = {path: every_turn(self.arrays[path], loop.turns) for path in source.flat.outcome}
        self.observe = observe and Stage(observe[0], Call(loop, observe[1], raw, {}))
        parts: list[Part]
        if self.observe:
            self.stages = [self.act, self.observe]
            self.outcome, parts = self.observe.call.outputs, [self.observe.call]
        else:
            self.stages = [self.act]
            self.outcome = {path: np.array(rows, order="C") for path, rows in raw.items()}
            parts = [loop.copy(self.outcome[path], rows) for path, rows in raw.items()]
        self.columns = row | {("next", *path): rows for path, rows in self.outcome.items()}
        self.carried = {path[1:]: rows for path, rows in row.items() if path[0] == "next"}
        following = self.outcome | self.carried | {IS_INIT: self.outcome[DONE]}
        parts += [loop.copy(rows[1:], following[path]) for path, rows in self.root.items()]
        self.record = sum(parts[1:], parts[0])
        self.record_and_act = (
            self.record + loop.stop_if(self.outcome[DONE]) + loop.next_turn + self.act.call
        )

    def fits(self, root: Leaves) -> bool:
        return self.source.simulator.arrays is self.arrays and super().fits(root)

    def play(self, steps: int) -> None:
        source, last = self.source, steps - 1
        steady = all(stage.steady for stage in self.stages)
        self.act.call.draw(0)
        self.act.call.run(0)
        for step in range(steps):
            ended = source.simulate(self.actions[step])
            if step == last or not steady:  # A user's code may ask the env where it is.
                source.current.update(source.read(source.flat.observed))
            if step == last:
                self._record(step)
            elif not ended and self._all_ready():
                self._record_and_act(step)
            else:
                self._record(step)
                self._act(step + 1)

    def _all_ready(self) -> bool:
        if not self.settled:
            if not all(map(Stage.verify, self.stages)):
                return False
            self.settled = all(stage.steady for stage in self.stages)
            # The two arguments of `Call.bind`, listed once so that a turn runs no Python loop.
            self.bound = [[each.call for each in self.stages], [each.state for each in self.stages]]
        return all(map(Call.bind, *self.bound))

    def _record_and_act(self, step: int) -> None:
        """The usual turn, in one native call."""
        if self.observe:
            self.observe.call.draw(step)
        self.act.call.draw(step + 1)
        if not self.record_and_act.run(step):  # A transform has ended an episode.
            self._reset(step)
            self._act(step + 1, drawn=True)

    def _record(self, step: int) -> None:
        """Write the outcome of the simulator's step and the next root."""
        observe = self.observe
        if observe is None or (observe.verify() and observe.bind()):
            if observe:
                observe.call.draw(step)
            self.record.run(step)
            if any_true(self.outcome[DONE][step]):
                self._reset(step)
        else:
            self._call_graph(observe, self.source.read_outcome(), step)
            self._reset(step)

    def _act(self, step: int, drawn: bool = False) -> None:
        if self.act.verify() and self.act.bind():
            if not drawn:
                self.act.call.draw(step)
            self.act.call.run(step)
        else:
            self._call_graph(self.act, _read(self.root, step), step)

    def _reset(self, step: int) -> None:
        """Write the next root in eager code, which resets the envs that have ended."""
        outcome, carried = _read(self.outcome, step), _read(self.carried, step)
        _write(self.root, step + 1, next_root(self.env, outcome, carried, native=False))
        self._forget_checks()

    def _call_graph(self, stage: Stage, inputs: Leaves, step: int) -> None:
        """Something that the stage reads has changed, so its graph chooses another program."""
        _write(stage.call.outputs, step, stage.graph(inputs))
        self.outdated = True
        self._forget_checks()


def _kinds(leaves: Leaves) -> list[Any]:
    return [(path, value.shape, value.dtype) for path, value in leaves.items()]


def _read(tapes: Tapes, row: int) -> Leaves:
    return {path: torch.from_numpy(rows[row, ...].copy()) for path, rows in tapes.items()}


def _write(tapes: Tapes, row: int, leaves: Leaves) -> None:
    check_same_keys(tapes, leaves)
    for path, value in leaves.items():
        tapes[path][row] = value.numpy()
