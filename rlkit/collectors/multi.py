"""Batches from envs and copies of the policy in worker processes."""

import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type
from torch import nn

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._tensordicts import build
from rlkit._timing import timed
from rlkit._workers.pool import Pool
from rlkit.collectors.broadcast import Broadcast
from rlkit.collectors.collector import Collector
from rlkit.collectors.queue import Part, Queue
from rlkit.collectors.remote_env import RemoteEnv
from rlkit.collectors.snapshot import Snapshot
from rlkit.collectors.worker import (
    NEW_STATISTICS,
    TRAJ_IDS,
    Order,
    Settings,
    Worker,
)
from rlkit.envs.parallel import gym_registry
from rlkit.envs.rollout import Policy
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.serial import Factory, list_factories
from rlkit.envs.state import try_load
from rlkit.envs.transforms.inference import InferencePolicy


class MultiCollector(Collector):
    """A `Collector` whose envs, and copies of whose policy, run in `num_workers` processes.

    A batch is `[envs, time]`, with the envs of all workers side by side. Each time that one is
    asked for, the workers are sent whatever has changed in the policy, and `policy_version` rises
    if anything has. `("collector", "policy_version")` tells which version acted. The workers
    share the statistics of a `VecNorm`.

    Args:
        factory: Makes the env of one worker, which may be a batch; or is a list of such functions.
        sync: If false, workers gather up to `queue_size` more batches while the caller works.
        in_order: If false, with `sync=False`, a batch is from the one worker that is ready first,
            which `("collector", "worker")` names. Replay slices then end with each batch.
        seed: Spawns a stream for each worker. By default it comes from torch's global generator.
        timeout: The seconds that a worker may take over one batch.
        start_method: As in `ParallelEnv`.

    >>> from rlkit.envs import GymEnv
    >>> cartpole = lambda: GymEnv("CartPole-v1")
    >>> with MultiCollector(2, cartpole, frames_per_batch=16, start_method="fork") as collector:
    ...     next(iter(collector)).batch_size
    torch.Size([2, 8])
    """

    env: RemoteEnv
    _graph_opaque = True

    def __init__(
        self,
        num_workers: int,
        factory: Factory | Sequence[Factory],
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = None,
        init_random_frames: int = 0,
        sync: bool = True,
        queue_size: int = 1,
        in_order: bool = True,
        seed: int | None = None,
        compile: bool | Literal["strict"] = False,
        cudagraph: bool = True,
        timeout: float | None = 300.0,
        start_method: str | None = None,
    ) -> None:
        self.num_workers = n = whole("num_workers", num_workers)
        factories, queue_size = list_factories(n, factory), whole("queue_size", queue_size)
        if sync and not (in_order and queue_size == 1):
            raise ValueError("in_order and queue_size are for workers that run ahead: sync=False.")
        seeds = spawn_seeds(int(torch.randint(2**62, ())) if seed is None else seed, n)
        snapshot, forked = Snapshot(policy), start_method == "fork"
        inherited = snapshot.code | snapshot.unpicklable if forked else {}
        registry = {} if forked else gym_registry()
        pool = Pool(
            [partial(Worker, factories[i], inherited, i, n, seeds[i], registry) for i in range(n)],
            timeout=timeout,
            start_method=start_method,
            preload=[__name__, "gymnasium"],
        )
        try:
            self._queue = queue = Queue(pool, 1 if sync else queue_size + 1)
            described, device = pool.call("describe"), _device(snapshot)
            env = RemoteEnv(described, n if in_order else 1, device, partial(_call, queue))
            super().__init__(
                env,
                policy,
                frames_per_batch=frames_per_batch,
                total_frames=total_frames,
                init_random_frames=init_random_frames,
            )
            self._steps = self.frames_per_batch // env.batch_size.numel()
            options = {"compile": compile, "cudagraph": cudagraph}
            pool.call("prepare", self._steps, policy is not None, options)
            slots = queue.depth * (1 if in_order else n)
            self._broadcast = Broadcast(queue, snapshot, inherited, described[0].statistics, slots)
        except BaseException:
            pool.close()
            raise
        self._sync, self._in_order, self._has_policy = sync, in_order, policy is not None
        self._compile_seconds = self._compile_seen = 0.0
        self._running: list[list[int]] = [[] for _ in range(n)]  # The episodes last delivered.

    @property
    def policy_version(self) -> int:
        """The version that the policy had when the last batch was asked for, from 0."""
        return self._broadcast.version

    @property
    def compiled(self) -> bool:
        """Whether the policy has run as compiled code in every worker that has answered."""
        reports = [own.report for own in self._queue.workers if own.answered]
        return bool(reports) and all(report.compiled for report in reports)

    @property
    def compile_seconds(self) -> float:
        """How long the caller has waited for workers that were compiling."""
        return self._compile_seconds

    @timed("waiting for workers")
    def _collect(self) -> TensorDict:
        queue, began = self._queue, time.perf_counter()
        snapshot = Snapshot(self.policy)
        self._order(snapshot)
        workers = queue.wait(everyone=self._in_order)
        seen = max(own.report.compile_seconds for own in queue.workers)
        self._compile_seconds += min(seen - self._compile_seen, time.perf_counter() - began)
        self._compile_seen = seen
        with queue.changing():
            parts = [queue.workers[worker].parts.popleft() for worker in workers]
            batch = self._join(parts, _device(snapshot))
            for worker, part in zip(workers, parts, strict=True):
                self._broadcast.statistics.add(part.leaves[NEW_STATISTICS])
                self._running[worker] = part.leaves[TRAJ_IDS][..., -1].flatten().tolist()
            if not self._in_order:
                batch.set(("collector", "worker"), torch.full_like(batch[TRAJ_IDS], workers[0]))
            self.frames, self._cut = self.frames + self.frames_per_batch, None
        return batch

    def _order(self, snapshot: Snapshot) -> None:
        """Publish the policy, and fill the queue, but with no more than will be asked for."""
        queue, broadcast = self._queue, self._broadcast
        if (self.policy is not None) != self._has_policy:
            raise ValueError("A MultiCollector cannot gain or lose its policy. Make a new one.")
        if self.frames_per_batch != self._steps * self.env.batch_size.numel():
            raise ValueError("The frames_per_batch of a MultiCollector is fixed. Make a new one.")
        queue.recover()
        broadcast.publish(snapshot)
        interaction = interaction_type() or InteractionType.RANDOM
        settings = Settings(broadcast.version, interaction.value, self.env.mode)
        if self._sync and any(p.settings != settings for own in queue.workers for p in own.parts):
            queue.restart()  # An interrupt has left parts from before the change.
        for level in range(queue.depth):
            for worker, own in enumerate(queue.workers):
                ahead = len(own.parts) if self._in_order else len(queue)
                before = self.frames + ahead * self.frames_per_batch
                total = math.inf if self.total_frames is None else self.total_frames
                if len(own.parts) == level and before < total:
                    left = (self.init_random_frames - before) / self.env.batch_size.numel()
                    random_steps = max(0, math.ceil(left))
                    order = Order(settings, broadcast.edition, broadcast.slot, random_steps)
                    queue.order(worker, order)

    def _join(self, parts: list[Part], device: torch.device) -> TensorDict:
        """A batch of copies of the parts."""
        keys = parts[0].leaves.keys()
        for part in parts:
            if odd := part.leaves.keys() ^ keys:
                raise KeyError(f"The policy wrote {show(*odd)} in some workers only.")
        leaves = {
            path: torch.cat([part.leaves[path] for part in parts]).to(device)
            for path in keys
            if path != NEW_STATISTICS
        }
        shape, names = leaves[TRAJ_IDS].shape, [*[None] * len(self.env.batch_size), "time"]
        return build(leaves, shape, parts[0].groups, device, names)

    def inference_policy(self) -> InferencePolicy:
        """As `Collector.inference_policy`, with the statistics of all batches so far."""
        self.env.to(_device(Snapshot(self.policy)))
        return super().inference_policy()

    def state_dict(self, *, episodes: bool = True) -> dict[str, Any]:
        """The counters, the policy, the statistics, the queued batches and the workers' envs.

        Without `episodes`, the last two are left out, so the workers may be dead.
        """
        self._warn_about_hidden_weights()
        broadcast = self._broadcast
        return {
            "queue": self._queue.state() if episodes else [],
            "workers": self._queue.pool.call("get_state") if episodes else [],
            "layout": self._layout(),
            "frames": self.frames,
            "running": [list(ids) for ids in self._running],
            "version": broadcast.version,
            "outdated": broadcast.has_changed(self.policy),
            "statistics": nn.ModuleList(broadcast.moments).state_dict(),
            "policy": self.policy.state_dict() if isinstance(self.policy, nn.Module) else {},
        }

    def check_state(self, state: dict[str, Any]) -> None:
        self._check_workers(state)
        if isinstance(self.policy, nn.Module):
            try_load(self.policy, state["policy"])
        try_load(nn.ModuleList(self._broadcast.moments), state["statistics"])

    def _check_workers(self, state: dict[str, Any]) -> bool:
        """Returns whether `state` has episodes for these workers."""
        if "layout" not in state:
            raise ValueError(
                f"The saved collector had a single process, but this one has {self._layout()}."
            )
        self._queue.drain()
        if fits := bool(state["workers"]) and state["layout"] == self._layout():
            self._queue.pool.scatter("check_state", state["workers"])
        return fits

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Episodes that the envs cannot restore start afresh.

        All do if the state is of another number of workers or envs.
        """
        fits = self._check_workers(state)
        queue, broadcast = self._queue, self._broadcast
        if isinstance(self.policy, nn.Module):
            self.policy.load_state_dict(state["policy"])
        nn.ModuleList(broadcast.moments).load_state_dict(state["statistics"])
        with queue.changing():
            queue.clear()
            running = [list(ids) for ids in state["running"]]
            if fits:
                going = queue.pool.scatter("set_state", state["workers"])
                saved_parts = zip(state["queue"], going, strict=True)
                # Without the queued parts, episodes that are lost end at the last step delivered.
                queue.load([own if goes else [] for own, goes in saved_parts])
            else:
                going = [False] * len(running)
                queue.pool.call("start_anew", state["frames"], max(chain([0], *running)) + 1)
        lost = (ids for ids, goes in zip(running, going, strict=True) if not goes)
        self.frames, self._cut = state["frames"], list(chain(*lost)) or None
        self._running = running if fits else [[] for _ in queue.workers]
        broadcast.resume(self.policy, state["version"], state["outdated"])

    def _layout(self) -> str:
        shape = (*self.env.batch_size, self._steps)
        return f"{self.num_workers} workers and batches of shape {shape}"

    def lost_episodes(self) -> list[int] | None:
        return self._cut

    def close(self) -> None:
        """End the workers, which close their envs. Calling it again does nothing."""
        self._queue.close()
        self._broadcast.close()


def _call(queue: Queue, method: str, *args: Any) -> list[Any]:
    queue.drain()
    return list(chain(*queue.pool.call(method, *args)))


def _device(snapshot: Snapshot) -> torch.device:
    """Where batches go: to the policy's weights."""
    weights = (t for t in snapshot.tensors if type(t) is nn.Parameter)
    return next((weight.device for weight in weights), torch.device("cpu"))
