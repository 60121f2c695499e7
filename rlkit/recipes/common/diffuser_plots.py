"""Pictures of what a planner plans, beside what then happens."""

import copy
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from rlkit._seeding import seeded
from rlkit.envs import RingEnv
from rlkit.modules import DiffusionPlanner
from rlkit.recipes.common.offline import OfflineConfig

_FEATURES, _STEPS, _PLANS, _PATHS = 6, 200, 10, 40


def plot_plans(config: OfflineConfig, planner: DiffusionPlanner, path: Path) -> None:
    """Draw one episode's states with plans along the way, or for the ring task, the plane."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    ring = config.env == "Ring-v0" and planner.model.labels.sizes.get("constraint") == 2
    with seeded(config.eval_seed):
        (_draw_plane if ring else _draw_series)(figure, config, planner)
    figure.savefig(path, dpi=100)


def _play(config: OfflineConfig, planner: DiffusionPlanner, episodes: int) -> TensorDict:
    with config.make_env(episodes) as env:
        env.set_seed(config.eval_seed)
        return env.rollout(_STEPS, config.acting(planner)).cpu()


def _draw_series(figure: Any, config: OfflineConfig, planner: DiffusionPlanner) -> None:
    episode, model = _play(config, planner, 1)[0], planner.model
    states, plans = episode[planner.in_keys[0]], episode[planner.out_keys[1]]
    offsets = model.stride * torch.arange(model.horizon - model.history)
    count = min(model.state_dim, _FEATURES)
    figure.set_size_inches(8, 0.8 + 1.5 * count)
    panels = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
    for feature, axes in enumerate(panels):
        axes.plot(states[:, feature], color="black", label="executed")
        every = planner.replan_every
        for step in range(0, len(states), every * max(1, len(states) // (every * _PLANS))):
            planned = plans[step, model.history :, feature]
            axes.plot(step + offsets, planned, ".-C1", label=None if step else "planned")
        axes.set(ylabel=f"state {feature}")
    panels[0].set(title=f"Plans on {config.env}")
    panels[0].legend()
    panels[-1].set(xlabel="step")


def _draw_plane(figure: Any, config: OfflineConfig, planner: DiffusionPlanner) -> None:
    from matplotlib.patches import Annulus

    within, beyond = {"constraint": [1, 0]}, {"constraint": [0, 1]}
    cases = {
        "no condition": ([], []),
        "within 1": ([within], []),
        "beyond 0.7": ([beyond], []),
        "within AND beyond": ([within, beyond], []),
        "within, NOT beyond": ([within], [beyond]),
    }
    planner = copy.deepcopy(planner)
    figure.set_size_inches(2.2 * len(cases), 4.6)
    panels = figure.subplots(2, len(cases), sharex=True, sharey=True)
    for column, (title, (conditions, negate)) in enumerate(cases.items()):
        data = _play(config, planner.ask(conditions, negate=negate), _PATHS)
        shown = data["next", "plan"][:, 0], data["next", "observation"]
        for axes, paths in zip(panels[:, column], shown, strict=True):
            width = RingEnv.outer - RingEnv.inner
            axes.add_patch(Annulus((0, 0), RingEnv.outer, width, color="C2", alpha=0.3, lw=0))
            axes.plot(paths[..., 0].T, paths[..., 1].T, color="C0", lw=0.5)
            axes.plot(paths[:, -1, 0], paths[:, -1, 1], ".k", markersize=4)
            axes.set(xlim=(-2, 2), ylim=(-2, 2), aspect="equal")
        panels[0, column].set(title=title)
    panels[0, 0].set(ylabel="first plans")
    panels[1, 0].set(ylabel="executed")
