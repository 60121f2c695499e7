"""Scoring the policy of a run."""

import copy
import warnings

import torch
from tensordict import TensorDict

from rlkit._seeding import seeded
from rlkit._tensordicts import flatten
from rlkit.collectors import evaluate
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.predictor import MODE
from rlkit.envs.rollout import Policy
from rlkit.training.runs.config import RunConfig

_EVALUATION_ENVS = 20
_PATIENCE = 10  # An episode may last this many times the longest that is known to end.
_SHORTEST_CAP = 1000
_TRIALS, _GRACE = 3, 5  # So many of the episodes that were cut get this many times as long.


def play(
    config: RunConfig,
    policy: Policy,
    episodes: int,
    seed: int,
    longest: int = 0,
    *,
    deterministic: bool | None = None,
    patient: bool = True,
) -> TensorDict:
    """What `evaluate` finds for a policy that takes raw observations, on a fresh env.

    If the env has no time limit, episodes are cut far beyond the `longest` that ended in training.
    If it is `patient`, it then tries whether they would have ended later.
    """
    gpus = [config.device] if torch.device(config.device).type == "cuda" else []
    config = copy.copy(config)
    config.info_metrics = tuple(dict.fromkeys([*config.info_metrics, SUCCESS]))

    def attempt(count: int, cap: int) -> TensorDict:
        # An env's constructor may draw from the global generators.
        with seeded(seed, gpus), config.make_env(max(1, min(episodes, _EVALUATION_ENVS))) as env:
            cut_at = None if env.time_limit else cap
            return evaluate(
                env,
                policy,
                count,
                seed=seed,
                deterministic=deterministic,
                cut_at=cut_at,
                progress=config.progress,
            )

    cap = max(_SHORTEST_CAP, _PATIENCE * longest)
    while (result := attempt(episodes, cap)).get("cut", torch.tensor(False)).any() and patient:
        # Training may have been too short to see an end. Let some that were cut go on for longer.
        count = int(result["cut"].nonzero()[:_TRIALS].max()) + 1
        trial = attempt(count, _GRACE * cap)
        if not (~trial["cut"] & (trial["length"] > cap)).any():
            break
        cap *= _PATIENCE
    return result


def means(result: TensorDict) -> dict[str, float]:
    """`eval_NAME` for each entry of an evaluation. A lone reward would only repeat the return.

    `eval_cut` is a count. An entry of `info` is averaged over the episodes that had it.
    """
    leaves = flatten(result)
    cut = leaves.pop(("cut",), torch.tensor(0))
    rewards = {path: leaves.pop(path) for path in list(leaves) if path[0] == "returns"}
    gains = rewards.keys() - {("returns", "cost")}
    leaves |= {path[1:]: value for path, value in rewards.items() if len(gains) > 1}
    found = {}
    for path, values in leaves.items():
        if not values.isnan().all():
            found["_".join(("eval", *path))] = values.float().nanmean().item()
        elif path[0] == "info" and ("info", f"{path[1]}_last") in leaves:
            warnings.warn(f"No step of the evaluation had info[{path[1]!r}].", stacklevel=1)
    return found | {"eval_cut": int(cut.sum())}


def acting_note(act_by: str) -> str:
    """What the command line says of how a policy acts."""
    if act_by == MODE:
        return "The policy acts by its mode."
    return "The policy acts by sampling. Pass --act-by mode to eval or export for its mode."


def cut_note(cut: int, episodes: int) -> str:
    """What the command line says of the episodes that an evaluation cut."""
    return (
        f"{cut} of {episodes} episodes did not end by themselves, and were cut at ten times the "
        f"longest of training, or at least {_SHORTEST_CAP:,} steps. --max-episode-steps gives the "
        "env a time limit."
    )
