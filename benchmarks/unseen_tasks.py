"""Our defaults beside Stable-Baselines3's, at equal frames, on tasks that no tuning has seen.

    python benchmarks/unseen_tasks.py runs/unseen

Finished runs are skipped. To keep the comparison honest, never choose a default on these tasks.
"""

import argparse
import json
from pathlib import Path

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rlkit.envs.names import find, make_registered
from rlkit.experiments import compare, sweep

SEEDS = (0, 1, 2)
FLAT = "gymnasium.wrappers:FlattenObservation"  # Its MlpPolicy takes no tuples and no grids.
WRAPPERS = {
    "Blackjack-v1": [FLAT],
    "MiniGrid-DoorKey-5x5-v0": ["minigrid.wrappers:ImgObsWrapper", FLAT],
}
EPISODES = {"Blackjack-v1": 2000, "Swimmer-v5": 10, "LunarLanderContinuous-v3": 20}
DISCRETE = ["LunarLander-v3", "Taxi-v4", "MiniGrid-DoorKey-5x5-v0"]
CONTINUOUS = ["InvertedDoublePendulum-v5", "Pusher-v5", "LunarLanderContinuous-v3", "Swimmer-v5"]
SUITES = {
    "ppo": (81_920, [*DISCRETE, CONTINUOUS[0]]),  # Whole batches on both sides.
    "dqn": (51_200, [*DISCRETE, "Blackjack-v1"]),
    "sac": (8000, CONTINUOUS),
}


def settings(algorithm, env):
    """What both sides are given."""
    frames, wrappers = SUITES[algorithm][0], WRAPPERS.get(env, [])
    return {"frames": frames, "wrappers": wrappers, "eval_episodes": EPISODES.get(env, 50)}


def train_ours(algorithm, env, out):
    given = settings(algorithm, env) | {"backend": "gymnasium"}
    sweep(algorithm, env, seeds=SEEDS, out=out / algorithm / "rlkit", **given)


def train_theirs(algorithm, env, out):
    """Leave what `compare` reads of a run. PPO counts with the better of its mode and samples."""
    given = settings(algorithm, env)

    def make() -> gymnasium.Env:
        made = make_registered(env)
        for wrapper in given["wrappers"]:
            made = find(wrapper)(made)
        return made

    torch.set_num_threads(1)
    for seed in SEEDS:
        folder = out / algorithm / "sb3" / f"{env}-seed{seed}"
        if (folder / "summary.json").exists():
            continue
        kind = getattr(stable_baselines3, algorithm.upper())
        model = kind("MlpPolicy", make(), seed=seed, device="cpu").learn(given["frames"])
        scores = [
            evaluate_policy(
                model, make_vec_env(make, 10, 1000 + 10 * seed), given["eval_episodes"], mode
            )[0]
            for mode in ([True, False] if algorithm == "ppo" else [True])
        ]
        config = {"format_version": 1, "algorithm": "sb3", "env": env, "seed": seed, **given}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "summary.json").write_text(json.dumps({"eval_return": float(max(scores))}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    arguments = parser.parse_args()
    for algorithm in arguments.only:
        for env in SUITES[algorithm][1]:
            train_ours(algorithm, env, arguments.out)
            train_theirs(algorithm, env, arguments.out)
        comparison = compare(arguments.out / algorithm, baseline="sb3")
        comparison.save(arguments.out / algorithm)
        print(comparison)


if __name__ == "__main__":
    main()
