"""A compiled collector's steps on a CPU, as loops over arrays.

The steps of a native env are one native call. Around a simulator, one call takes its arrays through
the transforms and the policy, into the batch and up to the next action.
"""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from rlkit._keys import Path
from rlkit._tensordicts import Leaves
from rlkit.envs.arrays import ArrayEnv
from rlkit.envs.contract import take_action
from rlkit.envs.layout import DONE, IS_INIT
from rlkit.envs.runner import OUTCOME, ROOT, SENT, Runner, check_same_keys, follow
from rlkit.graphs import Graph
from rlkit.graphs.introspection import is_stock
from rlkit.graphs.loops import Call, Loop, Part, Tapes, every_turn, most_turns, tape
from rlkit.graphs.program import Program


class StepLoops:
    """A runner's shortcut. It declines until the runner's own steps have compiled the programs."""

    def __init__(self, runner: Runner, graphs: dict[str, Graph]) -> None:
        self._runner, self._graphs = runner, graphs
        self._steps: _Steps | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": None}

    def pinned(self, steps: int) -> ExitStack:
        """Spare the graphs their checks between these steps, where that is safe."""
        stack = ExitStack()
        native = self._runner.env._is_native()
        for graph in self._graphs.values() if steps > 1 else ():
            if native or _is_steady(graph):
                stack.enter_context(graph.pinned())
        return stack

    def take(self, steps: int) -> Leaves | None:
        """Up to that many steps, as the leaves of a batch."""
        runner, env = self._runner, self._runner.env
        root = {path: env._now[path] for path in (*env.specs._observed, IS_INIT)} | runner.carried
        if not (self._steps and self._steps.is_ready(root)):
            self._steps = self._make(root)
            if not (self._steps and self._steps.is_ready(root)):
                return None
        return self._steps.take(root, steps)

    def _make(self, root: Leaves) -> "_Steps | None":
        env, source = self._runner.env, self._runner.env._source()
        kind: type[_Steps] = _NativeSteps
        stages = {"whole_step": root}
        if not env._is_native():
            if not (isinstance(source, ArrayEnv) and source.device.type == "cpu"):
                return None
            kind, stages = _SimulatedSteps, {"act": root}
            stages |= {} if source is env else {"observe": source._read(source.specs._outcome)}
        found = {}
        for name, leaves in stages.items():
            state, programs = (graph := self._graphs[name])._compiled_for(leaves)
            if not (fitting := [each for each in programs if each.gather(state, leaves)]):
                return None
            found[graph] = fitting[0]
        turns = most_turns(*found.values())
        return kind(self._runner, root, found, turns) if turns else None


def _is_steady(graph: Graph) -> bool:
    """Whether no Python value that a graph reads can change within a batch.

    Simulators and resets run between graphs. Only a user's code could read what they change.
    """
    roots = (part for part in graph._watch if type(part) is not dict)
    return all(isinstance(root, nn.Module) and all(map(is_stock, root.modules())) for root in roots)


class _Steps(ABC):
    """What the two kinds of loop share: the tapes of the root, and the binding of the calls."""

    calls: list[Call]
    columns: Tapes
    """The tape of each leaf of a batch."""

    def __init__(
        self, runner: Runner, root: Leaves, found: dict[Graph, Program], turns: int
    ) -> None:
        self.runner, self.graphs, self.loop = runner, list(found), Loop(turns)
        self.kinds, self.steady = _kinds(root), [False] * len(found)
        self.states: list[Any] = [None] * len(found)
        self.root = {path: tape(value, turns + 1) for path, value in root.items()}
        self.wire(*found.values())
        self.time_last: dict[int, Tapes] = {}  # Views of the columns, by their length.

    @abstractmethod
    def wire(self, *programs: Program) -> None:
        """Make the `calls` and the `columns`."""

    @abstractmethod
    def play(self, steps: int) -> None:
        """Fill that many rows of the columns, and the next of the root."""

    def is_ready(self, root: Leaves) -> bool:
        return _kinds(root) == self.kinds and self.rebind()

    def rebind(self, after_simulator: bool = False) -> bool:
        """Whether the programs still hold, after other code has run."""
        for i, (graph, call) in enumerate(zip(self.graphs, self.calls, strict=True)):
            if not (after_simulator and self.steady[i]):
                state, programs = graph._compiled_for(call.inputs)
                if call.program not in programs:
                    return False
                if state is not self.states[i]:
                    self.states[i], self.steady[i] = state, _is_steady(graph)
                call.own(state)
        return all(map(Call.bind, self.calls, self.states))

    def take(self, root: Leaves, most: int) -> Leaves:
        """Up to `most` steps from `root` on, as leaves of a batch."""
        steps, runner = min(most, self.loop.turns), self.runner
        _write(self.root, 0, root)
        self.play(steps)
        for graph in self.graphs:
            graph._calls += steps
        runner.env._now[IS_INIT] = torch.from_numpy(self.root[IS_INIT][steps].copy())
        runner.carried = _read({path: self.root[path] for path in runner.carried}, steps)
        if steps not in self.time_last:
            rank = len(runner.env.batch_size)
            self.time_last[steps] = {
                p: np.moveaxis(t[:steps], 0, rank) for p, t in self.columns.items()
            }
        return {path: torch.from_numpy(rows.copy()) for path, rows in self.time_last[steps].items()}


class _NativeSteps(_Steps):
    def wire(self, *programs: Program) -> None:
        following = {(ROOT, *path): rows[1:] for path, rows in self.root.items()}
        self.calls = [call := Call(self.loop, programs[0], self.root, following)]
        self.turn = call + self.loop.next_turn
        self.columns = {p: rows for p, rows in call.outputs.items() if p[0] not in (OUTCOME, ROOT)}
        self.columns |= {("next", *p[1:]): t for p, t in call.outputs.items() if p[0] == OUTCOME}

    def play(self, steps: int) -> None:
        self.calls[0].draw(0, steps)
        self.turn.run(0, steps)


class _SimulatedSteps(_Steps):
    def wire(self, *programs: Program) -> None:
        loop, env = self.loop, self.runner.env
        self.source: ArrayEnv = cast(ArrayEnv, env._source())
        self.arrays: Tapes = self.source._simulator.arrays
        self.calls = [act := Call(loop, programs[0], self.root, {})]
        row = {path: rows for path, rows in act.outputs.items() if path[0] != SENT}
        sent = row | {path[1:]: rows for path, rows in act.outputs.items() if path[0] == SENT}
        for path, spec in self.source.specs._actions.items():
            take_action(_read(sent, 0), path, spec, env.batch_size)
        self.actions = {path: sent[path] for path in self.source.specs._actions}

        raw = {
            path: every_turn(self.arrays[path], loop.turns) for path in self.source.specs._outcome
        }
        parts: list[Part]
        if programs[1:]:
            self.calls.append(observe := Call(loop, programs[1], raw, {}))
            self.outcome, parts = observe.outputs, [observe]
        else:
            self.outcome = {path: np.array(rows, order="C") for path, rows in raw.items()}
            parts = [loop.copy(self.outcome[path], rows) for path, rows in raw.items()]
        self.columns = row | {("next", *path): rows for path, rows in self.outcome.items()}
        self.carried = {path[1:]: rows for path, rows in row.items() if path[0] == "next"}
        following = self.outcome | self.carried | {IS_INIT: self.outcome[DONE]}
        copies = [loop.copy(rows[1:], following[path]) for path, rows in self.root.items()]
        self.observe = sum(parts[1:] + copies, parts[0])
        self.observe_and_act = (
            self.observe + loop.stop_if(self.outcome[DONE]) + loop.next_turn + act
        )

    def is_ready(self, root: Leaves) -> bool:
        return self.source._simulator.arrays is self.arrays and super().is_ready(root)

    def play(self, steps: int) -> None:
        source, (act, *observing), ready, acted, drawn = self.source, self.calls, True, False, False
        for step in range(steps):
            if not acted:
                self._act(step, ready, drawn)
            source._simulate({path: rows[step, ...] for path, rows in self.actions.items()})
            if not all(self.steady):  # A user's code may ask the env where it is.
                source._now.update(source._read(source.specs._observed))
            ready = self.rebind(after_simulator=ready)
            # A reset comes between the two programs, and its noise between theirs.
            drawn = ready and step + 1 < steps and 1 not in self.arrays[DONE].tobytes()
            if ready:
                for call in observing:
                    call.draw(step)
            if drawn:
                act.draw(step + 1)
                if acted := self.observe_and_act.run(step):
                    continue
            else:
                acted = False
                self.observe.run(step) if ready else self._observe_slowly(step)
            if not ready or 1 in self.outcome[DONE][step].tobytes():
                after = follow(
                    self.runner.env, _read(self.outcome, step), _read(self.carried, step)
                )
                _write(self.root, step + 1, after)
                ready = step + 1 < steps and self.rebind()
        if all(self.steady):
            source._now.update(source._read(source.specs._observed))

    def _act(self, step: int, ready: bool, drawn: bool) -> None:
        act = self.calls[0]
        if not ready:
            _write(act.outputs, step, self.graphs[0](_read(self.root, step)))
            return
        if not drawn:
            act.draw(step)
        act.run(step)

    def _observe_slowly(self, step: int) -> None:
        outcome = self.source._read(self.source.specs._outcome)
        _write(self.outcome, step, self.graphs[1](outcome) if self.graphs[1:] else outcome)


def _kinds(leaves: Leaves) -> list[Any]:
    return [(path, value.shape, value.dtype) for path, value in leaves.items()]


def _read(tapes: Tapes, row: int) -> Leaves:
    return {path: torch.from_numpy(rows[row, ...].copy()) for path, rows in tapes.items()}


def _write(tapes: dict[Path, Any], row: int, leaves: Leaves) -> None:
    check_same_keys(tapes, leaves)
    for path, value in leaves.items():
        tapes[path][row] = value.numpy()
