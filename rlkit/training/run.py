"""A run folder, and the bookkeeping around a training loop."""

import json
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from tqdm.auto import tqdm

from rlkit import __version__
from rlkit._numbers import whole
from rlkit._tensordicts import flatten
from rlkit.collectors import evaluate
from rlkit.envs.runner import Policy
from rlkit.training.checkpoint import save
from rlkit.training.config import RunConfig
from rlkit.training.learner import Learner
from rlkit.training.metrics import MetricsFile, plot_curve

FORMAT_VERSION = 1
_ROWS = 200  # About how many rows metrics.csv gets, however small the batches are.
_EVALUATION_ENVS = 20


class Run:
    """Seeds a run, shows its progress, and fills its folder.

    Build the parts inside `with Run(config) as run:`, loop over `run.batches(...)`, and end with
    `run.finish()`. The folder is only made once the loop starts.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        name = f"{config.algorithm}-{config.env}-{config.seed}".replace("/", "-").replace(":", "-")
        self.folder = Path(config.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        self._refuse_used_folder()
        self._metrics = MetricsFile(self.folder / "metrics.csv")
        self._latest: Mapping[Any, Any] | TensorDictBase = {}
        self._extra: dict[str, float] = {}
        self._returns: list[float] = []
        self._stack = ExitStack()
        self._collector: Any = None
        self._paused = 0.0

    def __enter__(self) -> Self:
        self._stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.config.threads)
        torch.manual_seed(self.config.seed)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def remaining(self) -> float:
        """The share of the run that was still to come before this batch, for schedules."""
        return self._remaining

    def batches(self, collector: Any, learner: Learner, **others: Any) -> Iterator[TensorDict]:
        """The collector's batches. It, the learner and `others` go into the checkpoint.

        Training returns are read from what `RewardSum` writes.
        """
        self._collector, self._learner, self._others = collector, learner, others
        self._stack.callback(collector.close)
        self._start()
        total = len(collector) * collector.frames_per_batch
        recent: deque[float] = deque(maxlen=20)
        logged, self._remaining = 0, 1.0
        with tqdm(
            total=total, unit="frame", unit_scale=True, disable=not self.config.progress
        ) as bar:
            for batch in collector:
                self._returns += _finished_returns(batch)
                yield batch
                self._remaining = 1 - collector.frames / total
                if collector.frames - logged >= total / _ROWS or collector.frames >= total:
                    recent.extend(self._returns)
                    if recent:
                        bar.set_postfix_str(f"return {fmean(recent):.1f}", refresh=False)
                    bar.update(collector.frames - logged)
                    logged = collector.frames
                    self._write_row({"frames": collector.frames})

    def updates(
        self, total: int, learner: Learner, policy: nn.Module, **others: Any
    ) -> Iterator[int]:
        """The numbers, from 0, of the updates still to do in a run that has no collector.

        `policy` is the live module, on raw observations. It, the learner and `others` go into
        the checkpoint. The curve comes from a few small evaluations along the way.
        """
        total, config = whole("total", total), self.config
        self._policy, self._learner, self._others = policy, learner, others
        self._start()
        with tqdm(total=total, unit="update", disable=not config.progress) as bar:
            for number in range(total):
                self._remaining = 1 - number / total
                yield number
                self._done = done = number + 1
                found = {}
                if done * config.curve_points // total > number * config.curve_points // total:
                    began = time.perf_counter()
                    episodes = min(config.curve_episodes, config.eval_episodes)
                    found = _means(play(config, policy, episodes, config.eval_seed + 1))
                    self._paused += time.perf_counter() - began
                if found or done * _ROWS // total > number * _ROWS // total:
                    bar.update(done - bar.n)
                    self._write_row({"updates": done} | found)

    def log(self, outputs: Mapping[Any, Any] | TensorDictBase, **extra: float) -> None:
        """Have the scalars of an update, and any `extra` ones, in the next row of metrics.csv."""
        self._latest, self._extra = outputs, extra

    def finish(self, **extra: Any) -> dict[str, Any]:
        """Save, evaluate the policy on a fresh env, draw the curve, and return the summary.

        `extra` entries, which are JSON values, are added to the summary.
        """
        config, collector, learner = self.config, self._collector, self._learner
        train_seconds, online = self._train_seconds(), collector is not None
        policy = collector.inference_policy() if online else self._policy
        workers = {"collector": collector, "learner": learner} if online else {"learner": learner}
        parts = {"policy": policy, **workers, **self._others}
        save(self.folder / "checkpoint", **parts)
        result = play(config, policy, config.eval_episodes, config.eval_seed)
        returns = result["return"]
        summary: dict[str, Any] = {
            **_means(result),
            "eval_return_std": returns.std(correction=0).item(),
            "eval_episodes": len(returns),
            "frames": collector.frames if online else 0,
            "updates": learner.updates if online else self._done,
            "train_seconds": train_seconds,
            "compile_seconds": self._compile_seconds(),
            "compiled": all(part.compiled for part in workers.values()),
            "backend": config.backend,
            "out": str(self.folder),
            **extra,
        }
        (self.folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        title = f"{config.algorithm} on {config.env}, seed {config.seed}"
        plot_curve(self._metrics.rows, summary["eval_return"], title, self.folder / "curve.png")
        return summary

    def _refuse_used_folder(self) -> None:
        if self.folder.exists() and (not self.folder.is_dir() or os.listdir(self.folder)):
            raise FileExistsError(
                f"{self.folder} exists and is not an empty folder, and a run never overwrites "
                "anything. Choose another --out."
            )

    def _start(self) -> None:
        self._refuse_used_folder()
        self.folder.mkdir(parents=True, exist_ok=True)
        header = {"format_version": FORMAT_VERSION, "rlkit_version": __version__}
        settings = {**header, "algorithm": self.config.algorithm, **asdict(self.config)}
        with (self.folder / "config.json").open("x") as file:  # Of two racing runs, one fails.
            file.write(json.dumps(settings, indent=2, default=str) + "\n")
        self._started = time.perf_counter()

    def _compile_seconds(self) -> float:
        parts = self._collector, self._learner, *self._others.values()
        return sum(getattr(part, "compile_seconds", 0.0) for part in parts)

    def _train_seconds(self) -> float:
        return time.perf_counter() - self._started - self._paused - self._compile_seconds()

    def _write_row(self, first: Mapping[str, float]) -> None:
        row = {**first, "train_seconds": round(self._train_seconds(), 3)}
        if self._returns:
            row |= {"train_return": fmean(self._returns), "episodes": len(self._returns)}
        for path, value in flatten(self._latest).items():
            if torch.as_tensor(value).ndim == 0:
                row[".".join(path)] = float(f"{float(value):.7g}")
        self._metrics.append(row | {name: float(value) for name, value in self._extra.items()})
        self._returns = []


def _finished_returns(batch: TensorDictBase) -> list[float]:
    done = batch.get(("next", "done")).squeeze(-1)
    if not done.any():
        return []
    sums = [v[done] for path, v in flatten(batch["next"]).items() if path[-1] == "episode_reward"]
    return torch.stack([v.flatten(1).mean(1) for v in sums]).sum(0).tolist() if sums else []


def play(config: RunConfig, policy: Policy, episodes: int, seed: int) -> TensorDict:
    """What `evaluate` finds for a policy that takes raw observations, on a fresh env."""
    with (
        torch.random.fork_rng(devices=[]),
        config.make_env(max(1, min(episodes, _EVALUATION_ENVS))) as env,
    ):
        return evaluate(env, policy, episodes, seed=seed)


def _means(result: TensorDict) -> dict[str, float]:
    """`eval_NAME` for each entry of an evaluation. A lone reward would only repeat the return."""
    leaves = flatten(result)
    rewards = {path: leaves.pop(path) for path in list(leaves) if path[0] == "returns"}
    leaves |= {path[1:]: value for path, value in rewards.items() if len(rewards) > 1}
    return {"_".join(("eval", *path)): v.float().mean().item() for path, v in leaves.items()}


def score(config: RunConfig, policy: Policy, episodes: int, seed: int) -> torch.Tensor:
    """The returns of a policy that takes raw observations, on a fresh env."""
    return play(config, policy, episodes, seed)["return"]


def read_settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """The algorithm and the settings of the run in `folder`."""
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run folder: it has no config.json.")
    try:
        settings = json.loads(path.read_bytes())
        version, algorithm = settings.pop("format_version"), settings.pop("algorithm")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not the config of an rlkit run: {error!r}.") from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this rlkit reads {FORMAT_VERSION}. "
            "Upgrade rlkit."
        )
    settings.pop("rlkit_version", None)
    return algorithm, {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()}
