"""A runner whose tensor work is compiled.

On a GPU the steps of a native env are one CUDA graph. On a CPU, steps run in `step_loops`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from rlkit._modes import acting
from rlkit._tensordicts import Leaves
from rlkit.collectors.step_loops import OUTCOME, ROOT, SENT, StepLoop, is_steady, make_loop
from rlkit.envs.base import EnvBase, stepper_of
from rlkit.envs.checks import warn_about_declarations
from rlkit.envs.contract import take_action
from rlkit.envs.rollout import Policy, Runner, join, next_root
from rlkit.graphs import Graph
from rlkit.graphs.cuda.loops import replay_turns

_IS_RANDOM = ("<random>",)


def make_runner(
    env: EnvBase, policy: Policy | None, compile: bool | Literal["strict"], cudagraph: bool = True
) -> Runner:
    """The runner of a policy in an env, compiled if that is asked for and there is a policy."""
    if not compile or policy is None:
        return Runner(stepper_of(env), env.reset, policy)
    warn_about_declarations(env, stacklevel=4)
    return CompiledRunner(env, policy, compile, cudagraph)


class CompiledRunner(Runner):
    """Runs the stages of a step as `graphs`, and on a CPU many steps as one `loop` over those.

    A tensor-native env needs only `whole_step`. Around any other, `act` runs before the simulator
    and `observe` after it, and resets, which are rare, stay eager.
    """

    def __init__(
        self, env: EnvBase, policy: Policy, compile: bool | Literal["strict"], cudagraph: bool
    ) -> None:
        super().__init__(stepper_of(env), env.reset, policy)
        # Random actions, and whether to take them. The graphs choose between those and the
        # policy's, so that a random start needs no graphs of its own.
        self.substitutes: Leaves = {}
        before, after = self.env.before_source(), self.env.after_source()
        stages: list[tuple[Any, str, list[object]]] = [
            (self.act, "the collector's policy", [policy, *before, self.substitutes]),
            (self.observe, "the collector's transforms", after),
            (self.whole_step, "the collector's step", [policy, env, self.substitutes]),
        ]
        self.graphs = {
            stage.__name__: Graph(
                stage, watch=watch, name=name, compile=compile, cudagraph=cudagraph
            )
            for stage, name, watch in stages
        }
        self.loop: StepLoop | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loop": None}

    def act(self, root: Leaves) -> Leaves:
        """The policy, then the transforms' actions."""
        row = self._decide(root)
        sent, actions = self.env.to_source(row), self.env.source.flat.actions
        return {**row, **{(SENT, *p): sent[p] for p in actions if sent.get(p) is not row.get(p)}}

    def observe(self, outcome: Leaves) -> Leaves:
        """The transforms' view of a step."""
        return self.env.from_source(outcome)

    def whole_step(self, root: Leaves) -> Leaves:
        """The policy, the step and the resets."""
        row = self._decide(root)
        outcome = self.env.step(row)
        after = next_root(self.env, outcome, self._carry(row), native=True)
        parts = ((OUTCOME, outcome), (ROOT, after))
        return row | {(part, *p): value for part, leaves in parts for p, value in leaves.items()}

    def expect_random_steps(self) -> None:
        """Have the graphs take random actions when told to. Do it before they are first traced."""
        if not self.substitutes:
            env = self.env
            self.substitutes[_IS_RANDOM] = torch.zeros((), dtype=torch.bool, device=env.device)
            for path, spec in env.flat.actions.items():
                self.substitutes[path] = spec.zero(env.batch_size, device=env.device)

    def _decide(self, root: Leaves) -> Leaves:
        with acting(self.policy):  # In the trace, so that a batch pays nothing for it.
            row = super()._decide(root)
        for path, spec in self.env.flat.actions.items() if self.substitutes else ():
            action = take_action(row, path, spec, self.env.batch_size)
            row[path] = (
                self.substitutes[path].to(action).where(self.substitutes[_IS_RANDOM], action)
            )
        return row

    def _random_chunk(self, steps: int, stop_at_end: bool) -> Leaves:
        env, parts = self.env, []
        self.expect_random_steps()
        drawn = env.random.draw(steps, env.device)
        try:
            self.substitutes[_IS_RANDOM].fill_(True)
            for step in range(steps):
                actions = {path: values[step] for path, values in drawn.items()}
                for path, action in env.random.legal(actions, env.current).items():
                    self.substitutes[path].copy_(action)
                parts.append(self._policy_chunk(1, stop_at_end))
        finally:
            self.substitutes[_IS_RANDOM].fill_(False)
        chunk = join(torch.cat, parts, len(env.batch_size)) if parts[1:] else parts[0]
        env.random.rescore(chunk)
        return chunk

    def _policy_chunk(self, steps: int, stop_at_end: bool) -> Leaves:
        if self.known and not stop_at_end:
            root = self.env.root() | self.carried
            if self.env.native and not self.loop and (chunk := self._replayed(root, steps)):
                return chunk
            if not (self.loop and self.loop.fits(root)):
                # There is no loop until single steps have compiled its programs.
                loop = make_loop(self.env, self.graphs, root)
                self.loop = loop if loop and loop.fits(root) else None
            if self.loop:
                chunk, self.carried = self.loop.take(root, steps)
                return chunk
        return self._steps(steps, stop_at_end)

    def _replayed(self, root: Leaves, most: int) -> Leaves | None:
        """Up to that many steps of a native env as one CUDA graph, once single steps are such."""
        env, graph = self.env, self.graphs["whole_step"]
        state, programs = graph.programs(root)
        carried = {path: (ROOT, *path) for path in root}
        for program in programs:
            if taken := replay_turns(program, state, root, most, carried, len(env.batch_size)):
                steps, chunk = taken
                graph.calls += steps
                env.raise_faults()
                self.go_on_from(_pop(chunk, ROOT))
                outcome = _pop(chunk, OUTCOME)
                return chunk | {("next", *path): value for path, value in outcome.items()}
        return None

    @contextmanager
    def _stepping(self, steps: int) -> Iterator[None]:
        """Spare the graphs their checks between these steps, where that is safe."""
        with ExitStack() as stack:
            for graph in self.graphs.values() if steps > 1 else ():
                if self.env.native or is_steady(graph):
                    stack.enter_context(graph.pinned())
            yield

    def _policy_step(self, root: Leaves) -> tuple[Leaves, Leaves, Leaves | None]:
        env = self.env
        if not self.known:  # The first step is eager: it shows what the policy writes and carries.
            return super()._policy_step(root)
        if env.native:
            row = self.graphs["whole_step"](root)
            return row, _pop(row, OUTCOME), _pop(row, ROOT)
        row = self.graphs["act"](root)
        sent = _pop(row, SENT)
        outcome = env.source.step(row | sent)
        return row, outcome if env.source is env else self.graphs["observe"](outcome), None


def _pop(leaves: Leaves, prefix: str) -> Leaves:
    return {path[1:]: leaves.pop(path) for path in [p for p in leaves if p[0] == prefix]}
