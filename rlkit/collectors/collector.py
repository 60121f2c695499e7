"""Batches of transitions, one after another."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from rlkit._devices import send
from rlkit._numbers import whole
from rlkit._timing import timed
from rlkit.collectors.compiled import CompiledRunner, make_runner
from rlkit.envs.arrays import any_true
from rlkit.envs.base import (
    EnvBase,
    check_is_env,
    check_lasting,
    other_batch,
    start_anew,
    stepper_of,
)
from rlkit.envs.lasting import lasting_state
from rlkit.envs.layout import IS_INIT
from rlkit.envs.rollout import Policy, Runner
from rlkit.envs.seeds import later_seed
from rlkit.envs.state import try_load
from rlkit.envs.transforms.inference import InferencePolicy
from rlkit.graphs import Graph
from rlkit.graphs.state import State


class Collector:
    """Iterates over batches of `[*envs, time]` transitions. Episodes run on across batches.

    The policy is used as it is, so every batch sees its latest weights, and it samples unless an
    interaction type is set. Its dropout and batch norm act in evaluation mode. Without a policy,
    and for the first `init_random_frames`, actions are random. `total_frames` and
    `init_random_frames` round up, to whole batches and whole steps. `("collector", "traj_ids")`
    numbers the episodes. `compile=True` compiles the policy and the transforms, and a tensor-native
    env with them.

    >>> from rlkit.envs import GymEnv
    >>> collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=16, total_frames=32)
    >>> [batch.batch_size for batch in collector]
    [torch.Size([16]), torch.Size([16])]
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = None,
        init_random_frames: int = 0,
        compile: bool | Literal["strict"] = False,
        cudagraph: bool = True,
    ) -> None:
        check_is_env(env)
        frames_per_batch = whole("frames_per_batch", frames_per_batch)
        _steps_per_batch(frames_per_batch, env)
        if total_frames is not None and total_frames < 0:
            raise ValueError(f"total_frames is {total_frames}. Pass None to collect without end.")
        self.env, self.policy = env, policy
        self.frames_per_batch, self.total_frames = frames_per_batch, total_frames
        self.init_random_frames = init_random_frames
        self.frames = 0
        """How many frames have been collected."""
        self._compiling, self._compiled_before = (compile, cudagraph), 0.0
        self._runner, self._runner_env = make_runner(env, policy, *self._compiling), env
        self._starts_at_random = bool(init_random_frames)
        # Episodes are numbered in NumPy, whose calls cost a fraction of torch's. That counts when
        # a batch is one step.
        self._traj_ids = np.zeros(env.batch_size, np.int64)
        self._trajs = 0
        self._cut: list[int] | None = None  # The episodes that a load has ended.

    @property
    def _graphs(self) -> dict[str, Graph]:
        return self._runner.graphs if isinstance(self._runner, CompiledRunner) else {}

    @property
    def compiled(self) -> bool:
        """Whether the policy has run as compiled code, and nothing fell back to eager."""
        used = [graph for graph in self._graphs.values() if graph.compile_seconds]
        return bool(used) and all(graph.compiled for graph in used)

    @property
    def captured(self) -> bool:
        """Whether all of that code runs as CUDA graphs."""
        used = (graph for graph in self._graphs.values() if graph.compile_seconds)
        return self.compiled and all(graph.captured for graph in used)

    @property
    def compile_seconds(self) -> float:
        """The time spent on tracing, compiling and checking so far."""
        return self._compiled_before + sum(each.compile_seconds for each in self._graphs.values())

    def __iter__(self) -> Iterator[TensorDict]:
        while self.total_frames is None or self.frames < self.total_frames:
            yield self._collect()

    def __len__(self) -> int:
        if self.total_frames is None:
            raise TypeError("A collector without total_frames has no length.")
        return math.ceil(self.total_frames / self.frames_per_batch)

    def __bool__(self) -> bool:
        return True  # Otherwise Python asks `__len__`, which may raise.

    @timed("policy")
    def _collect(self) -> TensorDict:
        runner = self._current_runner()
        if not runner.in_control():
            self._before_new_episodes()
        if self._starts_at_random and isinstance(runner, CompiledRunner):
            runner.expect_random_steps()  # Also after a load, for which the same code must run.
        steps = _steps_per_batch(self.frames_per_batch, self.env)
        random_frames = max(0, self.init_random_frames - self.frames)
        random_steps = math.ceil(random_frames / self._traj_ids.size)
        try:
            with (
                set_interaction_type(interaction_type() or InteractionType.RANDOM),
                torch.set_grad_enabled(False),
            ):
                leaves = runner.gather(steps, random_steps)
        except RuntimeError:
            self._check_device()
            raise
        self.frames += self.frames_per_batch
        leaves["collector", "traj_ids"] = self._number(leaves[IS_INIT])
        return runner.as_batch(leaves)

    def _current_runner(self) -> Runner:
        """The runner, which is made anew once another `policy` or `env` has been assigned."""
        old = self._runner
        if self.policy is old.policy and self.env is self._runner_env:
            return old
        if stepper_of(self.env).batch_size != self._traj_ids.shape:
            raise ValueError(
                f"The collector had envs of batch size {self._traj_ids.shape}, and was assigned "
                f"some of {tuple(self.env.batch_size)}. Make a new collector."
            )
        self._compiled_before = self.compile_seconds
        self._runner = make_runner(self.env, self.policy, *self._compiling)
        self._runner_env = self.env
        # A memory means nothing to another policy, so only episodes without one go on.
        if old.in_control() and old.env is self._runner.env and not old.carried:
            self._runner.take_control()
        return self._runner

    def _before_new_episodes(self) -> None:
        self._cut = None
        self._check_device()
        if self.frames:
            what = "The env is not where the collector left it"
            why = "Something else used it, a step failed, or the policy or the env was replaced"
            if lost := self._runner.env.status.lost:
                what, why = "The running episodes could not be restored", f"The cause: {lost}"
            warnings.warn(f"{what}, so new episodes start. {why}.", stacklevel=4)

    def _number(self, is_init: Tensor) -> Tensor:
        """Give each episode the next free id, in the order in which they start."""
        starts = is_init.numpy(force=True)[..., 0]
        ids = self._traj_ids[..., None].repeat(starts.shape[-1], -1)
        if any_true(starts):
            count = int(np.count_nonzero(starts))
            np.moveaxis(ids, -1, 0)[np.moveaxis(starts, -1, 0)] = np.arange(count) + self._trajs
            np.maximum.accumulate(ids, -1, out=ids)
            self._traj_ids, self._trajs = ids[..., -1].copy(), self._trajs + count
        numbers = torch.from_numpy(ids)
        return numbers if is_init.is_cpu else send(numbers, is_init.device)

    def _hides_weights(self) -> bool:
        """Whether the policy is a plain function that uses weights."""
        if isinstance(self.policy, nn.Module | None):
            return False
        return any(isinstance(tensor, nn.Parameter) for tensor in State([self.policy]).tensors)

    def _warn_about_hidden_weights(self) -> None:
        if self._hides_weights():
            warnings.warn(
                "The policy is a plain function, so the weights that it uses are not saved with "
                "the collector. Save them beside it, or make it an nn.Module, such as a "
                "TensorDictModule.",
                stacklevel=3,
            )

    def _check_device(self) -> None:
        weight = (
            next(self.policy.parameters(), None) if isinstance(self.policy, nn.Module) else None
        )
        if weight is not None and weight.device.type != self.env.device.type:
            raise ValueError(
                f"The policy is on {weight.device} but the env delivers to {self.env.device}. "
                f'Call env.to("{weight.device}").'
            )

    def inference_policy(self) -> InferencePolicy:
        """A frozen copy of the policy and transforms: raw observations in, env actions out."""
        if self.policy is None:
            raise ValueError("This collector has no policy.")
        if self._hides_weights():
            raise TypeError(
                "The policy is a plain function, so the weights that it uses cannot be frozen or "
                "saved with it. Make it an nn.Module, such as a TensorDictModule. To share the "
                "weights instead, use InferencePolicy(policy, env, frozen=False)."
            )
        return InferencePolicy(self.policy, self.env)

    def state_dict(self, *, episodes: bool = True) -> dict[str, Any]:
        """The counters, the policy, and the env with its transforms and their statistics.

        Without `episodes`, the simulators are left out, so they may be broken or closed.
        """
        self._warn_about_hidden_weights()
        runner = self._current_runner()
        return {
            "frames": self.frames,
            "trajs": self._trajs,
            "traj_ids": torch.tensor(self._traj_ids),
            "running": runner.in_control(),
            "carried": [[list(path), value] for path, value in runner.carried.items()],
            "groups": [[list(path), list(shape)] for path, shape in runner.groups.items()],
            # What the first, eager step found out. Another would round unlike a compiled one.
            "known": sorted(map(list, runner.known)),
            "env": self.env.state_dict() if episodes else lasting_state(self.env),
            "policy": self.policy.state_dict() if isinstance(self.policy, nn.Module) else {},
            **({} if episodes else {"without_episodes": True}),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `load_state_dict(state)` would, and change nothing."""
        anew = self._why_anew(state)
        if isinstance(self.policy, nn.Module):
            try_load(self.policy, state["policy"])
        if anew:
            check_lasting(self.env, state["env"])
        else:
            self.env.check_state(state["env"])

    def _why_anew(self, state: dict[str, Any]) -> str | None:
        """Why the episodes of `state` cannot even be tried, if that is so."""
        if "traj_ids" not in state:
            raise ValueError("The state was not saved by a Collector in a single process.")
        if state["traj_ids"].shape != self.env.batch_size:
            return other_batch(state["traj_ids"].shape, self.env.batch_size)
        left_out = "they were left out on purpose, as they are after a failure"
        return left_out if "without_episodes" in state else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Episodes that the env cannot restore start afresh.

        All do if the state is of another number of envs.
        """
        anew = self._why_anew(state)
        if isinstance(self.policy, nn.Module):
            self.policy.load_state_dict(state["policy"])
        if anew:
            start_anew(self.env, state["env"], anew)
            # Its first seed would repeat the first episodes. Only the innermost env must have one.
            *_, innermost = (part for part in self.env.modules() if isinstance(part, EnvBase))
            self.env.set_seed(later_seed(innermost.rng.initial_seed(), state["frames"]))
            self.frames, self._trajs = state["frames"], state["trajs"]
            self._cut = state["traj_ids"].flatten().tolist()
            self._traj_ids.fill(-1)
            return
        self.env.load_state_dict(state["env"])
        self.frames, self._trajs, self._cut = state["frames"], state["trajs"], None
        self._traj_ids = state["traj_ids"].numpy(force=True).copy()
        runner, device = self._current_runner(), self.env.device
        runner.carried = {tuple(p): value.to(device, copy=True) for p, value in state["carried"]}
        runner.groups.update({tuple(path): tuple(shape) for path, shape in state["groups"]})
        runner.known = set(map(tuple, state.get("known", ()) if self._graphs else ()))
        if state["running"]:
            runner.take_control()

    def lost_episodes(self) -> list[int] | None:
        """The ids of the episodes that will not go on, or None if they will. `load` asks."""
        cut = self.frames and not self._runner.in_control()
        return (self._cut or self._traj_ids.flatten().tolist()) if cut else None

    def close(self) -> None:
        """Close the env."""
        self.env.close()

    def __del__(self) -> None:
        """Free a GPU's memory now: the graphs refer to their runner, so they would linger."""
        for graph in self._graphs.values() if "_runner" in vars(self) else ():
            graph.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _steps_per_batch(frames: int, env: EnvBase) -> int:
    steps, rest = divmod(frames, env.batch_size.numel())
    if rest or steps < 1:
        raise ValueError(
            f"frames_per_batch must be a multiple of the number of envs, {env.batch_size.numel()}, "
            f"but got {frames}."
        )
    return int(steps)
