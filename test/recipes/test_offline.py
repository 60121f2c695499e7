"""Every offline recipe and option, at sizes too small to learn anything."""

import shutil
import signal
from dataclasses import replace
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rlkit.cli import main
from rlkit.data import from_episodes, load_dataset, save_dataset
from rlkit.data.datasets.info import fingerprint
from rlkit.envs import GymEnv
from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Learner, SavedRun

REAL, CHOICE, MIXED = "OfflineReal-v0", "OfflineChoice-v0", "OfflineMixed-v0"
ALGORITHMS = ["bc", "td3bc", "cql", "iql", "bear", "plas"]


class Short(gym.Env):
    """Four steps of random observations. The reward depends on the action."""

    def __init__(self, seen, action):
        self.observation_space, self.action_space = seen, action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps == 4, {}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The envs, registered, and a folder with 40 random steps of each."""
    folder, box = tmp_path_factory.mktemp("datasets"), gym.spaces.Box(100, 110, (3,))
    pixels = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    mixed = gym.spaces.Dict(where=box, room=gym.spaces.Discrete(3), pixels=pixels)
    spaces = {
        REAL: (box, gym.spaces.Box(-1, 3, (2,))),
        CHOICE: (box, gym.spaces.Discrete(3)),
        MIXED: (mixed, gym.spaces.Box(-1, 1, (2, 2))),
    }
    for name, (seen, action) in spaces.items():
        gym.register(name, Short, kwargs={"seen": seen, "action": action})
        with GymEnv(name) as env:
            env.set_seed(0)
            save_dataset(env.rollout(40, break_when_any_done=False), folder / name)
    yield folder
    for name in spaces:
        del gym.registry[name]


@pytest.fixture
def tiny(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)

    def make(algorithm, env=REAL, data=None, **changes):
        settings = {
            "updates": 4, "batch_size": 8, "hidden_sizes": (8,), "channels": (2,), "lr": 0.01,
            "eval_episodes": 1, "compile": False, "progress": False, "out": str(tmp_path / "run"),
            "dataset": str(datasets / env), "backend": "gymnasium", "curve_points": 1,
        }  # fmt: skip
        if data is not None:
            save_dataset(data, tmp_path / "own")
            settings["dataset"] = str(tmp_path / "own")
        return find_recipe(algorithm).defaults(env, **settings | changes)

    return make


@pytest.fixture
def updates(monkeypatch):
    """The loss, phase, batch, learning rates and outputs of every update."""
    seen, step = [], Learner.step

    def spy(self, batch):
        lr = [group["lr"] for group in self.optimizer.param_groups]
        seen.append({"loss": self.loss, "phase": self.loss.phase, "batch": batch, "lr": lr})
        seen[-1]["outputs"] = step(self, batch)
        return seen[-1]["outputs"]

    monkeypatch.setattr(Learner, "step", spy)
    return seen


def train(config):
    return find_recipe(config.algorithm).train(config)


def weights(config):
    return dict(load_policy(config.out)[0].state_dict())


CASES = [(name, REAL) for name in ALGORITHMS] + [(name, CHOICE) for name in ("bc", "cql", "iql")]


@pytest.mark.parametrize(("algorithm", "env"), [*CASES, *[(name, MIXED) for name in ALGORITHMS]])
def test_a_run_is_evaluated_again_without_its_dataset(tiny, datasets, algorithm, env, capsys):
    changes = {"perturbation": 0.1} if (algorithm, env) == ("plas", MIXED) else {}
    data = load_dataset(datasets / env)
    config = tiny(algorithm, env, data, **changes)
    summary, total = train(config), data["next", "reward"].sum().item()
    assert (summary["updates"], summary["dataset_frames"]) == (4, 40)
    assert summary["dataset_return"] == pytest.approx(total / 10, abs=1e-5)
    shutil.rmtree(config.dataset)
    main(["eval", config.out])
    assert capsys.readouterr().out.split()[-1] == f"{summary['eval_return']:.2f}"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_units_of_observations_change_nothing(tiny, datasets, tmp_path, updates, algorithm):
    """So every network, targets included, has the statistics, and the saved policy too."""
    data, actions = load_dataset(datasets / REAL).clone(), []
    for name, scale in ("first", 10.0), ("second", 100.0):
        for key in "observation", ("next", "observation"):
            data[key] = (data[key] - 100) * scale
        save_dataset(data, tmp_path / name)
        config = tiny(algorithm, dataset=str(tmp_path / name), out=str(tmp_path / f"{name}-run"))
        train(config)
        actions.append(load_policy(config.out)[0](data.select("observation"))["action"])
    assert_close(dict(updates[3]["outputs"]), dict(updates[7]["outputs"]), atol=1e-2, rtol=1e-2)
    assert_close(*actions, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("bc", REAL, {"normalize_observations": False}),
        ("td3bc", REAL, {"alpha": 0.5, "policy_noise": 0.1, "noise_clip": 0.3, "actor_delay": 3}),
        ("td3bc", REAL, {"min_q_scale": 5.0, "gamma": 0.5}),
        ("cql", REAL, {"min_q_weight": 2.0, "num_random": 3, "lagrange_thresh": -1.0}),
        ("cql", CHOICE, {"min_q_weight": 2.0, "gamma": 0.5}),
        ("iql", REAL, {"expectile": 0.9, "temperature": 0.5, "gamma": 0.5}),
        ("bear", REAL, {"mmd_threshold": 0.1, "kernel": "gaussian", "mmd_sigma": 5.0}),
        ("bear", REAL, {"kl_weight": 0.2, "lmbda": 1.0, "num_target_samples": 2, "gamma": 0.5}),
        ("plas", REAL, {"kl_weight": 0.2, "lmbda": 1.0, "gamma": 0.5}),
    ],
    ids=str,
)
def test_options_reach_the_loss(tiny, updates, algorithm, env, changes):
    train(tiny(algorithm, env, **changes))
    loss = updates[0]["loss"]
    standardised = any(key.endswith(".mean") for key in loss.state_dict())
    assert standardised == changes.get("normalize_observations", True)
    for name in changes.keys() - {"normalize_observations"}:
        assert getattr(loss, name) == changes[name]
    assert ("loss_alpha_prime" in updates[0]["outputs"]) == ("lagrange_thresh" in changes)


def test_options_reach_the_policies(tiny):
    assert len(find_recipe("bear").make_policy(tiny("bear", num_samples=7)).noise) == 7
    policy = find_recipe("plas").make_policy(tiny("plas", latent_limit=0.5, perturbation=0.25))
    assert (policy[0].bounds.high.tolist(), policy[2].limit) == ([0.5] * 4, 0.25)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_layer_norm_is_for_the_values_alone(tiny, updates, layer_norm):
    train(tiny("iql", layer_norm=layer_norm, updates=1))
    modules = updates[0]["loss"].named_modules()
    owners = {name.split(".")[0] for name, each in modules if isinstance(each, torch.nn.LayerNorm)}
    assert owners == ({"critics", "target_critics", "value_network"} if layer_norm else set())


@pytest.mark.parametrize(("algorithm", "phase"), [("bear", "warmup"), ("plas", "vae")])
def test_a_longer_run_keeps_its_warm_up(tiny, updates, algorithm, phase):
    config = tiny(algorithm, warmup=0.75)
    train(config)
    train(replace(config, updates=8, resume=True))
    assert [update["phase"] for update in updates] == [phase] * 3 + ["all"] * 5


@pytest.mark.parametrize("anneal", [False, True])
def test_learning_rates(tiny, updates, anneal):
    train(tiny("td3bc", actor_lr_scale=0.5, anneal_lr=anneal))
    shares = [1, 0.75, 0.5, 0.25] if anneal else [1] * 4
    assert_close([update["lr"] for update in updates], [[0.01 * s, 0.005 * s] for s in shares])


def episodes(*rewards, action=(0.0, 0.0), width=3):
    return from_episodes(
        {"obs": np.ones((3, width)), "actions": np.array([action] * 2), "rewards": [reward] * 2}
        for reward in rewards
    )


@pytest.mark.parametrize(
    ("shift", "scale", "rewards", "scaled"),
    [
        (-2.0, 2.0, [1, 3], {-2, 2}),
        (0.0, None, [1, 3], {250, 750}),
        (0.0, None, [3], {1}),
        (-1.0, "auto", [3, -1], {1, -1}),
        ("auto", "auto", [7, 3], {1, -1}),
    ],
)
def test_rewards_are_shifted_and_then_scaled(tiny, updates, shift, scale, rewards, scaled):
    data = episodes(*rewards)
    train(tiny("iql", data=data, reward_shift=shift, reward_scale=scale, batch_size=32))
    assert set(updates[0]["batch"]["next", "reward"].flatten().tolist()) == scaled


def test_rewards_are_not_centred_where_living_longer_earns_more(tiny, updates):
    data = from_episodes(
        {"obs": np.ones((n + 1, 3)), "actions": np.zeros((n, 2)), "rewards": [5.0] * n}
        | {"terminated": True}
        for n in (2, 3)
    )
    train(tiny("iql", data=data))
    assert updates[0]["batch"]["next", "reward"].unique().tolist() == [1]


def test_turns_of_several_updates_add_up_to_the_run(tiny, updates, monkeypatch):
    monkeypatch.setattr("rlkit.recipes.OfflineConfig.turn_size", 3)
    assert train(tiny("iql", updates=7))["updates"] == len(updates) == 7
    assert len({each["batch"]["observation"].sum().item() for each in updates}) == 7


@pytest.mark.parametrize(("action", "clip"), [(9.0, True), (3.00001, False)])
def test_actions_are_clipped_on_request_or_if_only_rounded(tiny, updates, action, clip):
    train(tiny("bc", data=episodes(1, action=(0.0, action)), clip_actions=clip))
    assert updates[0]["batch"]["action"].tolist() == [[-0.5, 1.0]] * 8


@pytest.mark.parametrize(
    ("algorithm", "env", "data", "changes", "message"),
    [
        ("bc", REAL, None, {"dataset": ""}, "Name one with --dataset"),
        ("bc", REAL, None, {"dataset": "nowhere"}, "no dataset at nowhere"),
        ("bc", MIXED, {}, {}, r'lacks "where".*It holds.*"observation"'),
        ("bc", REAL, {"width": 4}, {}, r'"observation" is torch.float32 of shape \(4,\)'),
        ("bc", REAL, {"action": (0.0,)}, {}, r'"action" is torch.float32 of shape \(1,\)'),
        ("bc", REAL, {"action": (0, 1)}, {}, '"action" is torch.int64'),
        ("bc", REAL, {"action": (0.0, 3.5)}, {}, r"\[0.0, 3.5\] in row 0.*--clip-actions"),
        ("bc", CHOICE, {"action": 0.5}, {}, '"action" is 0.5 in row 0.*Categorical'),
        ("bc", CHOICE, {"action": 3}, {"clip_actions": True}, '"action" is 3 in row 0.*n=3'),
        ("bear", CHOICE, None, {}, "needs one continuous action.*Use bc, cql or iql"),
        ("cql", CHOICE, None, {"lagrange_thresh": 1.0}, "for continuous actions"),
        ("plas", REAL, None, {"warmup": 1.0}, "warmup is a share"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(
    tiny, tmp_path, algorithm, env, data, changes, message
):
    config = tiny(algorithm, env, None if data is None else episodes(1, **data), **changes)
    with pytest.raises((ValueError, KeyError, FileNotFoundError), match=message):
        train(config)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_file_whose_ends_are_unclear_trains_once_they_are_stated(tiny, tmp_path, updates, end):
    seen = np.arange(15.0).reshape(5, 3)
    columns = {"observations": seen[:-1], "next_observations": seen[1:], "rewards": np.ones(4)}
    np.savez(tmp_path / "log.npz", **columns, actions=np.zeros((4, 2)), dones=[0, 1, 0, 1])
    config = tiny("bc", dataset=str(tmp_path / "log.npz"), batch_size=32)
    with pytest.raises(ValueError, match="episode_end"):
        train(config)
    train(replace(config, episode_end=end))
    after = updates[0]["batch"]["next"]
    assert after["done"].any()
    assert after["terminated"].equal(after["done"] & (end == "terminated"))


def test_categories_may_be_stored_as_floats(tiny, updates):
    train(tiny("bc", CHOICE, episodes(1, action=2.0)))
    assert_close(updates[0]["batch"]["action"], torch.full((8,), 2))


def test_a_dataset_is_only_read_in_pieces(tiny, monkeypatch):
    class Largest(TorchDispatchMode):
        """The most elements in a result that is no view."""

        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not function.is_view:
                if result.dtype == torch.uint8:  # A generator's state.
                    return result
                self.size = max(self.size, result.numel())
            return result

    seen, rewards = np.random.default_rng(0).normal(5, 2, (3, 701, 3)), np.ones((3, 700))
    data = from_episodes(
        {"obs": each, "actions": np.zeros((700, 2)), "rewards": reward * (number + 1)}
        for number, (each, reward) in enumerate(zip(seen, rewards, strict=True))
    )
    config = tiny("bc", data=data, curve_points=0)
    mapped = load_dataset(config.dataset)
    monkeypatch.setattr("rlkit.recipes.common.offline.load_dataset", lambda path, **_: mapped)
    monkeypatch.setattr("rlkit.recipes.common.transitions._PIECE", 300)
    monkeypatch.setattr("rlkit.training.Run.finish", lambda self, judge, **extra: extra)
    policy = find_recipe("bc").make_policy(config)
    monkeypatch.setattr(find_recipe("bc"), "make_policy", lambda config: policy)
    with Largest() as largest:
        assert train(config) == {"dataset_frames": 2100, "dataset_return": 1400}
    assert largest.size <= 2100  # A column of rewards, and never one of observations.
    scaler, rows = policy.net.scalers[0], seen[:, :-1].reshape(-1, 3)
    assert_close(scaler.mean, torch.tensor(rows.mean(0)).float())
    assert_close(scaler.std, torch.tensor(rows.std(0)).float())


@pytest.mark.parametrize("env", [REAL, ""])
def test_a_run_verifies_and_checksums_its_dataset_once(tiny, datasets, env, monkeypatch):
    load, checksum = Mock(wraps=load_dataset), Mock(wraps=fingerprint)
    monkeypatch.setattr("rlkit.recipes.common.offline.load_dataset", load)
    for module in "offline", "transitions":
        monkeypatch.setattr(f"rlkit.recipes.common.{module}.fingerprint", checksum)
    config = tiny("bc", env, dataset=str(datasets / REAL), estimate_updates=1)
    train(config)
    assert [call.kwargs["check"] for call in load.call_args_list] == [False, True]
    assert checksum.call_count == 1
    assert SavedRun(config.out).task_digests["data"] == fingerprint(load_dataset(config.dataset))


def test_settings_that_train_again_record_the_dataset_as_it_is_then(tiny, datasets, tmp_path):
    data = load_dataset(datasets / REAL)
    train(config := tiny("bc", data=data))
    save_dataset(data[:20], shorter := tmp_path / "shorter")
    config.dataset, config.out = str(shorter), str(tmp_path / "again")
    assert train(config)["dataset_frames"] == 20
    assert SavedRun(config.out).task_digests["data"] == fingerprint(load_dataset(shorter))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resumed_run_equals_an_uninterrupted_one(tiny, tmp_path, algorithm, monkeypatch):
    changes = {"warmup": 0.5} if algorithm in ("bear", "plas") else {}
    whole = tiny(algorithm, updates=6, anneal_lr=True, **changes)
    broken, step = replace(whole, out=str(tmp_path / "broken"), resume=True), Learner.step
    expected = train(whole)

    def interrupted(self, batch):
        if self.updates in (0, 3):  # Within a warm-up, and after it.
            signal.raise_signal(signal.SIGINT)
        return step(self, batch)

    monkeypatch.setattr(Learner, "step", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                train(broken)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert train(broken)["eval_return"] == expected["eval_return"]
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)


def test_the_command_line_trains_a_traced_learner(tiny, datasets, tmp_path, capsys):
    flags = f"--dataset {datasets / REAL} --updates 3 --hidden-sizes 8 --eval-episodes 1"
    main(["train", "bc", REAL, *flags.split(), "--out", str(tmp_path / "run"), "--no-progress"])
    printed = capsys.readouterr().out
    assert "3 updates" in printed
    assert "of compiling" in printed
