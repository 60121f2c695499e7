"""`rlkit collect` and `rlkit audit`, on tiny runs."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlkit.cli import main
from rlkit.data import (
    LazyTensorStorage,
    ReplayBuffer,
    audit,
    dataset_info,
    load_dataset,
    save_dataset,
)
from rlkit.envs import GymEnv, SerialEnv, make_env
from rlkit.recipes import collect_dataset, iql, load_policy, mappo, ppo
from rlkit.recipes.common import collecting
from rlkit.training import save

QUICK = {"compile": False, "progress": False, "eval_episodes": 1, "hidden_sizes": (8,)}


def train(folder, env, **changes):
    settings = {"frames": 64, "steps": 32, "num_envs": 2, "epochs": 1, "backend": "gymnasium"}
    ppo.train(ppo.defaults(env, out=str(folder), **{**QUICK, **settings, **changes}))
    return str(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two Pendulum runs, each with a normaliser of its own, and one on CartPole."""
    folder = tmp_path_factory.mktemp("runs")
    pendulum = [train(folder / str(seed), "Pendulum-v1", seed=seed, lr=0.05) for seed in (100, 101)]
    return [*pendulum, train(folder / "cartpole", "CartPole-v1", recurrent="gru", seed=100)]


def modes(run, data):
    with set_interaction_type(InteractionType.DETERMINISTIC):
        return load_policy(run)[0](data.select("observation"))["action"]


def test_each_run_gives_an_equal_part_of_raw_transitions(runs, tmp_path, capsys):
    out = tmp_path / "set"
    assert (
        main(["collect", *runs[:2], "--frames", "501", "--out", str(out), "--deterministic"]) == 0
    )
    data = load_dataset(out)
    assert set(data.keys()) == {"observation", "action", "is_init", "episode", "source", "next"}
    assert data["source"].tolist() == [0] * 251 + [1] * 250
    assert data["episode"].bincount().tolist() == [200, 51, 200, 50]
    assert data["next", "truncated"][:, 0].nonzero()[:, 0].tolist() == [199, 250, 450, 500]
    assert not data["next", "terminated"].any()
    # Pendulum's own equations hold only for raw observations, actions and rewards.
    cos, sin, speed = data["observation"].unbind(1)
    cost = torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * data["action"][:, 0] ** 2
    torch.testing.assert_close(data["next", "reward"][:, 0], -cost, atol=1e-4, rtol=0)
    for source in (0, 1):
        own = data[data["source"] == source]
        torch.testing.assert_close(own["action"], modes(runs[source], own))
        assert not torch.allclose(own["action"], modes(runs[1 - source], own), atol=1e-3)
    returned = data["next", "reward"][251:451].double().sum()
    assert f"250 frames, 1 whole episodes, mean return {returned:.2f}" in capsys.readouterr().out
    sources = json.loads((out / "dataset.json").read_text())["metadata"]["sources"]
    assert [source["run"] for source in sources] == runs[:2]
    info = dataset_info(data)
    assert (info.env, info.action_spec.high.item()) == ({"env": "Pendulum-v1"}, 2)
    assert main(["audit", str(out), "--env", "Pendulum-v1"]) == 0


def test_sampling_is_seeded_and_leaves_the_global_generator_alone(runs, tmp_path):
    before = torch.get_rng_state()
    for name, seed in (("a", 100), ("b", 100), ("c", 101)):
        collect_dataset([runs[0], runs[0]], tmp_path / name, frames=20, seed=seed)
    assert torch.equal(torch.get_rng_state(), before)
    a, b, c = (load_dataset(tmp_path / name) for name in "abc")
    assert (a == b).all()
    assert (a["observation"] != c["observation"]).any()
    assert (a["observation"][0] != a["observation"][10]).any()
    assert not torch.allclose(a["action"], modes(runs[0], a), atol=0.01)


def test_untrained_and_random_policies_can_be_named(runs, tmp_path):
    names = [f"{runs[0]}:untrained", f"{runs[0]}:random", f"{runs[0]}/checkpoint"]
    collect_dataset(names, tmp_path, frames=150, deterministic=True)
    untrained, random, trained = load_dataset(tmp_path).split(50)
    torch.manual_seed(100)
    with ppo.make_collector(load_policy(runs[0])[1]) as fresh:
        policy = fresh.inference_policy()
    with set_interaction_type(InteractionType.DETERMINISTIC):
        torch.testing.assert_close(untrained["action"], policy(untrained.clone())["action"])
    assert not torch.allclose(untrained["action"], modes(runs[0], untrained), atol=1e-3)
    assert random["action"].min() < -1.5 < 1.5 < random["action"].max()
    torch.testing.assert_close(trained["action"], modes(runs[0], trained))


def test_samples_beyond_the_bounds_are_clipped_for_the_env_and_the_dataset(runs, tmp_path):
    collect_dataset(runs[0], tmp_path / "old", frames=20)
    settings = {"dataset": str(tmp_path / "old"), "updates": 1, "curve_points": 0, **QUICK}
    iql.train(iql.defaults("Pendulum-v1", out=str(tmp_path / "run"), backend="native", **settings))
    collect_dataset(tmp_path / "run", tmp_path / "new", frames=200)
    assert load_dataset(tmp_path / "new")["action"].abs().max() == 2


@pytest.mark.parametrize("room", [1 << 30, 0])
def test_several_envs_give_whole_episodes_unless_memory_is_short(runs, tmp_path, monkeypatch, room):
    monkeypatch.setattr(collecting, "_FRAMES_PER_ENV", 10)
    monkeypatch.setattr(collecting, "_STEPS", 7)
    monkeypatch.setattr(collecting, "_HELD_BYTES", room)
    (summary,) = collect_dataset(runs[2], tmp_path, frames=300, num_envs=4)
    data = load_dataset(tmp_path)
    assert len(data) == 300
    assert audit(data) == []
    ends = data["next", "terminated"][:, 0]
    assert ends.sum() > 3
    if room:
        assert not data["next", "truncated"][:-1].any()
        assert data["observation"][data["is_init"][:, 0]].abs().max() <= 0.05
        lengths = data["episode"].bincount()[: ends.sum()]
        assert summary["return"] == pytest.approx(lengths.float().mean().item())
    else:
        assert data["episode"].bincount().max() == 7


class Costly(gymnasium.Wrapper):
    def step(self, action):
        *step, info = super().step(action)
        return *step, {**info, "cost": float(abs(action[0]) > 1)}


def test_costs_are_kept_when_the_env_gives_them(runs, tmp_path, monkeypatch):
    def costly(config, num_envs, **options):
        return SerialEnv(num_envs, lambda: GymEnv(Costly(gymnasium.make("Pendulum-v1")), cost=True))

    loaded = load_policy(runs[0])
    monkeypatch.setattr(collecting, "policy_of", lambda *_: loaded)
    monkeypatch.setattr(ppo.Config, "make_env", costly)
    (summary,) = collect_dataset(f"{runs[0]}:random", tmp_path, frames=200)
    data = load_dataset(tmp_path)
    assert "cost" not in data
    assert torch.equal(data["next", "cost"], (data["action"].abs() > 1).float())
    assert summary["cost"] == data["next", "cost"].sum()


def test_groups_are_collected(tmp_path):
    settings = {**QUICK, "frames": 32, "steps": 16, "num_envs": 2, "epochs": 1}
    mappo.train(mappo.defaults("Navigation-v0", out=str(tmp_path / "run"), **settings))
    (summary,) = collect_dataset(tmp_path / "run", tmp_path / "set", frames=60)
    data = load_dataset(tmp_path / "set")
    assert data["next", "agents"].batch_size == (60, 3)
    assert summary["return"] == pytest.approx(data["next", "agents", "reward"][:50].sum() / 3)
    assert audit(data, action_spec=make_env("Navigation-v0").action_spec) == []


def test_bad_requests_are_refused_and_write_nothing(runs, tmp_path, capsys):
    out = str(tmp_path / "set")
    for arguments, message in [
        ([*runs[1:], "--frames", "9", "--out", out], "is Pendulum-v1, but in"),
        ([*runs[:2], "--frames", "1", "--out", out], "at least 2"),
        ([f"{runs[0]}:half", "--frames", "9", "--out", out], "not a run folder"),
        ([runs[0], "--frames", "9", "--out", runs[1]], "never overwrites"),
    ]:
        assert main(["collect", *arguments]) == 1
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_audit_names_faults_in_a_file_and_fails(tmp_path, capsys):
    steps = {"acts": [0.0, 3.0, 0.0], "rews": [0, 0, np.nan], "timeouts": [0, 0, 1]}
    np.savez(path := tmp_path / "data.npz", obs=np.arange(4.0), **steps)
    assert main(["audit", str(path), "--env", "Pendulum-v1"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith('non-finite: ("next", "reward") at row 2')
    assert lines[1].startswith('action: "action" at row 1')
    assert lines[2] == f"2 findings in {path}."
    assert main(["audit", str(path), "--ignore", "non-finite"]) == 0
    assert capsys.readouterr().out == f"No findings in {path}.\n"


def test_audit_finds_the_buffers_in_a_checkpoint(runs, tmp_path, capsys):
    data = make_env("CartPole-v1", 2, "gymnasium", seed=100).rollout(60, break_when_any_done=False)
    save_dataset(data, tmp_path / "set")
    assert main(["audit", str(tmp_path / "set")]) == 0
    good, bad = (ReplayBuffer(LazyTensorStorage(50), store_once="observation") for _ in range(2))
    good.extend(data)
    data["next", "reward"][1, 55] = torch.nan
    slot = bad.extend(data)[1, 55]
    save(tmp_path / "run" / "checkpoint", good=good, bad=bad, net=torch.nn.Linear(1, 1))
    for path in (tmp_path / "run", tmp_path / "run" / "checkpoint"):
        assert main(["audit", str(path)]) == 1
        out = capsys.readouterr().out
        assert "No findings in 'good'" in out
        assert (
            f"\"reward\") at row {slot}: it holds a NaN or an infinity.\n1 finding in 'bad'" in out
        )
    save(tmp_path / "job" / "checkpoint", buffer=good)
    save(tmp_path / "job" / "ranks" / "1-3", buffer=bad)
    assert main(["audit", str(tmp_path / "job")]) == 1
    assert "1 finding in 'buffer' of " + str(tmp_path / "job" / "ranks") in capsys.readouterr().out
    assert main(["audit", runs[0]]) == 1
    assert "has no replay buffer" in capsys.readouterr().err
