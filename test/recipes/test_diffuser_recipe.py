import json
from statistics import median

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlkit.cli import main
from rlkit.collectors import evaluate
from rlkit.data import from_episodes, save_dataset
from rlkit.envs import PendulumEnv, RingEnv
from rlkit.recipes import diffuser, load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Learner
from rlkit.training.runs.evaluations import Evaluations

TINY = {
    "updates": 2, "batch_size": 4, "widths": (4,), "context_dim": 4, "sample_steps": 1,
    "eval_episodes": 2, "curve_points": 0, "compile": False, "progress": False,
}  # fmt: skip


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    save_dataset(RingEnv.demonstrations(4, seed=0), folder / "ring")
    swings = PendulumEnv(batch_size=3).rollout(200)
    swings["next", "cost"] = (swings["action"].abs() > 1).float()
    swings.names = None
    save_dataset(swings.reshape(-1), folder / "pendulum")
    return folder


def test_the_command_trains_plots_and_reloads_without_the_dataset(tmp_path):
    save_dataset(RingEnv.demonstrations(4, seed=0), tmp_path / "data")
    flags = "--updates 2 --widths 4 --sample-steps 1 --eval-episodes 2 --no-compile --no-progress"
    paths = ["--dataset", str(tmp_path / "data"), "--out", str(tmp_path / "run")]
    assert main(["train", "diffuser", "Ring-v0", *flags.split(), *paths]) == 0
    (tmp_path / "data").rename(tmp_path / "gone")
    assert (tmp_path / "run" / "plans.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["dataset_frames"] == 200
    planner, _ = load_policy(tmp_path / "run", satisfy=(0,), avoid=(1,), guidance=3.0)
    assert (planner.guidance, planner._signs.tolist()) == (3, [-1, 1])


def test_the_plans_that_are_drawn_are_those_of_the_best_policy(datasets, tmp_path, monkeypatch):
    drawn, returns = [], iter([5.0, 0.0, 0.0, 0.0])
    monkeypatch.setattr(diffuser, "plot_plans", lambda config, planner, path: drawn.append(planner))
    monkeypatch.setattr(Evaluations, "score", lambda *_: {"eval_return": next(returns)})
    options = TINY | {"updates": 4, "curve_points": 2, "keep_best": True, "out": str(tmp_path)}
    summary = diffuser.train(
        diffuser.defaults("Ring-v0", dataset=str(datasets / "ring"), **options)
    )
    assert summary["best_updates"] == 2
    kept = load_policy(tmp_path)[0]
    assert_close(list(drawn[0].parameters()), list(kept.parameters()), rtol=0, atol=0)


def test_every_label_and_option_reaches_the_saved_planner(datasets, tmp_path):
    options = {
        "labels": ("return_to_go", "cost_to_go", "constraint"), "cost_limits": (50.0, 60.0),
        "satisfy": (2,), "history": 1, "inverse": "autoregressive", "padding": "ignore",
        "sample_steps": 1, "warm_steps": 1, "backend": "native",
    }  # fmt: skip
    paths = {"dataset": str(datasets / "pendulum"), "out": str(tmp_path)}
    summary = diffuser.train(diffuser.defaults("Pendulum-v1", **TINY | options | paths))
    planner, config = load_policy(tmp_path)
    again = evaluate(config.make_env(2), planner, 2, seed=config.eval_seed)["return"]
    assert again.mean().item() == pytest.approx(summary["eval_return"])
    assert planner.model.labels.sizes == {"return_to_go": 1, "cost_to_go": 1, "constraint": 3}
    assert planner.model.states.high[2] > 3
    assert (tmp_path / "plans.png").exists()


def test_a_run_that_dies_and_resumes_equals_an_uninterrupted_one(datasets, tmp_path, monkeypatch):
    """Nothing is saved on the way out, so the run goes on from its last periodic checkpoint."""
    monkeypatch.setattr(diffuser, "plot_plans", lambda *_: None)
    options = TINY | {"updates": 5, "dataset": str(datasets / "ring"), "checkpoint_seconds": 1e-9}
    whole = diffuser.defaults("Ring-v0", out=str(tmp_path / "whole"), **options)
    broken = diffuser.defaults("Ring-v0", out=str(tmp_path / "broken"), resume=True, **options)
    expected, step, taken = diffuser.train(whole), Learner.step, []

    def dying(self, batch):
        taken.append(self.updates)
        out = step(self, batch)
        if len(taken) == 3:
            raise MemoryError
        return out

    monkeypatch.setattr(Learner, "step", dying)
    with pytest.raises(MemoryError):
        diffuser.train(broken)
    assert diffuser.train(broken)["eval_return"] == expected["eval_return"]
    assert taken == [0, 1, 2, 2, 3, 4]
    assert_close(*(load_policy(c.out)[0].state_dict() for c in (broken, whole)), rtol=0, atol=0)


class Wide(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (200,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(200, np.float32), {}

    def step(self, action):
        return np.zeros(200, np.float32), 0.0, True, False, {}


class Allocations(TorchDispatchMode):
    """Finds the bytes of the largest tensor that is not a view of another."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        given, made = (
            {
                (s := t.untyped_storage()).data_ptr(): s.nbytes()
                for t in tensors
                if torch.is_tensor(t)
            }
            for tensors in (tree_leaves((args, kwargs)), tree_leaves(out))
        )
        self.largest = max([self.largest, *(made[at] for at in made.keys() - given.keys())])
        return out


def test_a_mapped_dataset_is_read_in_place_and_actions_are_clipped(tmp_path, monkeypatch):
    states = np.random.default_rng(0).uniform(-1, 1, (40, 101, 200)).astype(np.float32)
    episodes = [{"obs": s, "actions": 2 * s[1:], "rewards": s[1:, 0]} for s in states]
    save_dataset(from_episodes(episodes), tmp_path / "data")
    limit, step, actions = states.nbytes // 8, Learner.step, []
    for name, value in {
        "rlkit.data.buffers.memory.free_memory": lambda: limit,
        "rlkit.data.datasets.rows.CHUNK_BYTES": limit // 2,
        "rlkit.training.checkpoints.format._CHUNK": 1 << 16,
        "rlkit.modules.diffusion.model._PIECE": limit // 16,
        "rlkit.recipes.common.transitions._PIECE": limit // 16,
        "rlkit.recipes.diffuser.plot_plans": lambda *_: None,
        "rlkit.training.Learner.step": lambda s, b: actions.append(b["action"]) or step(s, b),
    }.items():
        monkeypatch.setattr(name, value)
    monkeypatch.setitem(gym.registry, "Wide-v0", gym.envs.registration.EnvSpec("Wide-v0", Wide))
    options = {"horizon": 4, "history": 1, "hidden_sizes": (4,), "clip_actions": True}
    paths = {"dataset": str(tmp_path / "data"), "out": str(tmp_path / "run")}
    with Allocations() as seen:
        summary = diffuser.train(diffuser.defaults("Wide-v0", **TINY | options | paths))
    assert summary["dataset_frames"] == 4000
    assert 0 < seen.largest < limit
    assert torch.stack(actions).abs().max() == 1


@pytest.mark.parametrize(
    ("env", "dataset", "changes", "message"),
    [
        ("Ring-v0", "", {}, "--dataset"),
        ("Ring-v0", "pendulum", {}, "recorded in"),
        ("Ring-v0", "ring", {"satisfy": (2,)}, "no constraint 2"),
        ("Ring-v0", "ring", {"labels": ("cost_to_go",)}, "gives no cost_to_go"),
        ("Pendulum-v1", "pendulum", {"cost_limits": (99.0,)}, "constraint is not among --labels"),
        ("Pendulum-v1", "pendulum", {"target_cost": 0.2}, "cost_to_go is not among --labels"),
        ("Ring-v0", "ring", {"num_constraints": 3}, r'"constraint" has shape \(200, 2\)'),
        ("Ring-v0", "ring", {"widths": (4, 4, 4)}, "multiple of 4"),
        ("Ring-v0", "ring", {"inverse": "bins"}, "inverse must be"),
        ("CartPole-v1", "ring", {"backend": "native"}, "continuous"),
    ],
)
def test_mistakes_are_named_before_a_folder_is_made(
    datasets, tmp_path, env, dataset, changes, message
):
    paths = {"dataset": dataset and str(datasets / dataset), "out": str(tmp_path / "run")}
    with pytest.raises(ValueError, match=message):
        diffuser.train(diffuser.defaults(env, **TINY | changes | paths))
    assert not (tmp_path / "run").exists()


def test_conditions_that_the_data_cannot_teach_are_refused(datasets, tmp_path):
    options = TINY | {"dataset": str(datasets / "pendulum"), "backend": "native"}
    options |= {"out": str(tmp_path / "run")}
    with pytest.raises(ValueError, match=r"return_to_go of -200.0 is far beyond the data"):
        diffuser.train(diffuser.defaults("Pendulum-v1", target_return=-200.0, **options))
    with pytest.warns(UserWarning, match="far beyond the data"):  # An old run still resumes.
        diffuser.make_policy(
            diffuser.defaults("Pendulum-v1", target_return=-200.0, resume=True, **options)
        )
    options |= {"labels": ("constraint",), "cost_limits": (1.0,), "satisfy": (0,)}
    with pytest.raises(ValueError, match="No episode of the dataset has constraint 0"):
        diffuser.train(diffuser.defaults("Pendulum-v1", **options))


RING_CASES = {
    "no condition": {"satisfy": ()},
    "within": {"satisfy": (0,)},
    "beyond": {"satisfy": (1,)},
    "both": {},
    "within, not beyond": {"satisfy": (0,), "avoid": (1,)},
    "beyond, not within": {"satisfy": (1,), "avoid": (0,)},
    "both, full chain": {"sample_steps": None},
}


def ring_rates(run, **changes):
    """Of 500 executed episodes, the percentages that end within, beyond, and both."""
    planner, config = load_policy(run, **changes)
    ends = []
    for part in range(5):
        env = config.make_env(100)
        env.set_seed(config.eval_seed + part)
        torch.manual_seed(config.eval_seed + part)
        ends.append(env.rollout(50, planner)["next", "observation"][:, -1, :2].norm(dim=-1))
    radius = torch.cat(ends)
    within, beyond = radius <= 1, radius >= 0.7
    return [met.sum().item() / 5 for met in (within, beyond, within & beyond)]


@pytest.mark.slow
def test_constraints_that_were_learned_apart_compose(tmp_path):
    """`pytest -s` prints the table."""
    found = {case: [] for case in RING_CASES}
    for seed in range(3):
        dataset, out = tmp_path / f"data-{seed}", tmp_path / f"run-{seed}"
        save_dataset(RingEnv.demonstrations(seed=seed), dataset)
        paths = {"dataset": str(dataset), "out": str(out)}
        print(diffuser.train(diffuser.defaults("Ring-v0", seed=seed, progress=False, **paths)))
        for case, changes in RING_CASES.items():
            found[case].append(ring_rates(out, **changes))
            print(f"seed {seed}, {case}: within, beyond, both = {found[case][-1]}", flush=True)
    within, beyond, both = (
        {case: median(rates[column] for rates in found[case]) for case in found}
        for column in range(3)
    )
    assert min(within["within"], beyond["beyond"]) >= 99
    assert both["both"] >= max(95, both["both, full chain"] - 2)
    assert max(both["no condition"], both["within"], both["beyond"]) <= 60
    assert max(beyond["within, not beyond"], within["beyond, not within"]) <= 5


def pendulum_returns(dataset, out, seed):
    """The mean returns of 100 episodes when asked for 0.6, 0.9 and 1, and that of the data."""
    paths = {"dataset": str(dataset), "out": str(out)}
    summary = diffuser.train(diffuser.defaults("Pendulum-v1", seed=seed, progress=False, **paths))
    found = []
    for target in (0.6, 0.9):
        planner, config = load_policy(out, target_return=target)
        played = evaluate(config.make_env(100), planner, 100, seed=config.eval_seed)
        found.append(played["return"].mean().item())
    return [*found, summary["eval_return"], summary["dataset_return"]]


@pytest.mark.slow
def test_on_mixed_data_the_return_follows_what_is_asked_for(pendulum_data, tmp_path):
    """The data is in equal parts from an untrained, a half-trained and a trained agent."""
    mixed = str(pendulum_data / "mixed")
    found, bc = [], find_recipe("bc")
    for seed in range(3):
        paths = {"dataset": mixed, "out": str(tmp_path / f"bc-{seed}")}
        cloned = bc.train(bc.defaults("Pendulum-v1", seed=seed, progress=False, **paths))
        found.append([*pendulum_returns(mixed, tmp_path / str(seed), seed), cloned["eval_return"]])
    print("Asked for 0.6, 0.9 and 1; the data; bc:", *found, sep="\n")
    low, middle, high, data, cloned = map(median, zip(*found, strict=True))
    assert low < middle < high
    assert high >= -220
    assert high > max(data, cloned)
