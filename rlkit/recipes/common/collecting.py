"""A dataset from the policies of finished runs: `rlkit collect RUN...`."""

import os
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from tqdm import tqdm

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._seeding import seed_simulators, seeded
from rlkit._tensordicts import flatten, own_key
from rlkit.collectors import Collector
from rlkit.data import DatasetInfo, save_dataset
from rlkit.envs import ClipAction, EnvBase, TransformedEnv, is_cost
from rlkit.recipes.common.registry import policy_of, trained_specs, untrained_policy
from rlkit.training import RunConfig, SavedRun

_STEPS = 100
_FRAMES_PER_ENV = 1000  # With fewer, a further env would mostly run episodes that are not kept.
_HELD_BYTES = 2 << 30
_MAKING = ("env_kwargs", "wrappers", "max_episode_steps")  # Beside its name, these make the env.


@dataclass
class _Source:
    name: str
    policy: nn.Module | None
    config: RunConfig
    frames: int
    totals: list[dict[str, float]] = field(default_factory=list)
    """The return and the cost of each whole episode."""


def collect_dataset(
    runs: Iterable[str | os.PathLike[str]],
    path: str | os.PathLike[str],
    *,
    frames: int,
    deterministic: bool = False,
    seed: int = 0,
    num_envs: int = 8,
    progress: bool = False,
    **changes: Any,
) -> list[dict[str, Any]]:
    """Write exactly `frames` raw transitions, in equal parts from `runs`, as a new dataset.

    Each policy acts behind its own frozen normaliser, and samples unless `deterministic`.
    `"RUN:untrained"` names a run's policy before training, and `"RUN:random"` random actions in
    its env. `changes` are those of `load_policy`, such as `device`. The result has a summary for
    each value of the dataset's `"source"`.
    """
    names = [os.fspath(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not names:
        raise ValueError("Name at least one run to collect from.")
    frames, num_envs = whole("frames", frames, len(names)), whole("num_envs", num_envs)
    seeds = np.random.SeedSequence(whole("seed", seed, 0)).generate_state(len(names)).tolist()
    share, rest = divmod(frames, len(names))
    sources = [
        _Source(name, *_policy(name, changes), share + (number < rest))
        for number, name in enumerate(names)
    ]
    _check_alike(sources)
    listed = [{"run": s.name, "algorithm": s.config.algorithm, "frames": s.frames} for s in sources]
    info = _info(sources[0].config)
    metadata = {**info.env, "seed": seed, "deterministic": deterministic, "sources": listed}

    def pieces() -> Generator[TensorDict]:
        with tqdm(total=frames, unit="frame", unit_scale=True, disable=not progress) as bar:
            for number, source in enumerate(sources):
                count = min(num_envs, max(1, source.frames // _FRAMES_PER_ENV))
                seed_simulators(seeds[number])
                with source.config.make_env(count) as env:
                    env.set_seed(seeds[number])
                    torch.manual_seed(seeds[number])
                    for piece in _episodes(env, source):
                        bar.update(len(piece))
                        yield piece.set(
                            own_key(piece, ("source",)), torch.full(piece.shape, number)
                        )

    mode = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with seeded(None, devices), set_interaction_type(mode), closing(pieces()) as data:
        save_dataset(data, path, metadata=metadata, info=info)
    for entry, source in zip(listed, sources, strict=True):
        entry["episodes"] = len(source.totals)
        for name in source.totals[0] if source.totals else ():
            entry[name] = fmean(totals[name] for totals in source.totals)
    return listed


def _info(config: RunConfig) -> DatasetInfo:
    """What lets a recipe learn from the dataset without the env."""
    with seeded(None), config.make_env(1) as env:
        specs = env.specs
    made = {name: value for name in ("env", *_MAKING) if (value := getattr(config, name))}
    is_plain = list(specs.action.leaves()) == [("action",)]
    return DatasetInfo(
        observation_spec=specs.observation.exclude(*specs.reported),
        action_spec=specs.action["action"] if is_plain else specs.action,
        env=made,
    )


def _policy(name: str, changes: dict[str, Any]) -> tuple[nn.Module | None, RunConfig]:
    run, _, kind = name.rpartition(":")
    if kind not in ("untrained", "random") or not run or os.path.exists(name):
        run, kind = name, "trained"
    folder = Path(run)
    if folder.name == "checkpoint" and not (folder / "config.json").exists():
        folder = folder.parent
    saved, settings = SavedRun(folder), dict(changes)
    policy, config = policy_of(saved, settings.pop("recipe", None), **settings)
    if not config.env:
        raise ValueError(f"{name} learned from a dataset, with no env. Name one with --env.")
    if kind != "untrained":
        return (policy if kind == "trained" else None), config
    return untrained_policy(config, trained_specs(saved, config)), config


def _check_alike(sources: list[_Source]) -> None:
    """Refuse, before anything runs, envs whose transitions cannot share a dataset."""

    def facts(source: _Source) -> dict[str, Any]:
        with source.config.make_env(1) as env:
            step = flatten(_raw(env, env.fake_tensordict())[0])
            entries = {show(p): f"{v.dtype} of shape {tuple(v.shape)}" for p, v in step.items()}
            entries["the action"] = str(env.action_spec)
        names = (*_MAKING, "speed_limit", "cost_key")
        settings = {name: getattr(source.config, name) for name in names}
        return {"the env": source.config.env, **settings, **entries}

    first, *others = map(facts, sources)
    for source, other in zip(sources[1:], others, strict=True):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"In {sources[0].name} {name} is {first.get(name, 'absent')}, but in "
                    f"{source.name} it is {other.get(name, 'absent')}. The runs of one dataset "
                    "must share an env: collect them apart."
                )


def _raw(env: EnvBase, batch: Any) -> TensorDict:
    """What the env took and gave, without the policy's other outputs and what is only logged."""
    logged = {key for path in env.specs.reported for key in (path, ("next", *path))}
    return batch.select(*(key for key in flatten(env.fake_tensordict()) if key not in logged)).cpu()


def _episodes(env: EnvBase, source: _Source) -> Iterator[TensorDict]:
    """Pieces of episodes, `source.frames` in all.

    Episodes come in the order in which they start, since the first to finish are the short ones.
    """
    waiting: dict[int, list[TensorDict]] = {}
    totals: dict[str, float] | None = None
    left, held, current = source.frames, 0, -1
    steps = min(_STEPS, left)
    # A Gaussian policy, such as IQL's, samples beyond the bounds. What the env took is kept.
    clipped = TransformedEnv(env, clip := ClipAction())
    for batch in Collector(clipped, source.policy, frames_per_batch=steps * env.batch_size.numel()):
        ids = batch["collector", "traj_ids"].cpu().view(-1)
        batch = _raw(env, clip.on_action(batch)).reshape(-1)
        numbers, lengths = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
        for number, part in zip(numbers, batch.split(lengths), strict=True):
            waiting.setdefault(number, []).append(part)
        frame_bytes = batch.bytes() // len(batch)
        held += len(batch)
        crowded = held * frame_bytes > _HELD_BYTES  # Endless episodes are cut to make room.
        for number in sorted(waiting):
            piece: Any = TensorDict.cat(waiting.pop(number))[:left]
            left, held = left - len(piece), held - len(piece)
            if number != current:
                totals = {} if piece["is_init"][0] else None
                piece["is_init"][0], current = True, number
            ended = bool(piece["next", "done"][-1])
            if totals is not None:
                _tally(totals, piece, env.specs.reward.leaves())
                if ended:
                    source.totals.append(totals)
            yield piece
            if not left:
                return
            if not (ended or crowded):
                break


def _tally(totals: dict[str, float], piece: Any, rewards: Collection[Any]) -> None:
    """Add a piece's rewards and costs up, averaged over the members of a group."""
    for path, values in flatten(piece["next"]).items():
        if path in rewards:
            name = "cost" if is_cost(path) else "return"
            active = piece.get((*path[:-1], "active"), None) if len(path) > 1 else None
            values = values if active is None else values * active
            total = values.reshape(len(values), -1).double().mean(1).sum().item()
            totals[name] = totals.get(name, 0.0) + total
