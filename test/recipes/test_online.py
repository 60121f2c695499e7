"""Every online recipe and option, at sizes too small to learn anything."""

import csv
import json
import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type

from rlkit.cli import main
from rlkit.data import ReplayBuffer
from rlkit.modules import ConvNet
from rlkit.recipes import load_policy, make_network, sac
from rlkit.recipes.common.registry import find_recipe
from rlkit.specs import Bounded, Unbounded
from rlkit.training import Learner, load
from rlkit.training.runs.saved import values_before

CARTPOLE, PENDULUM, PONG = "CartPole-v1", "Pendulum-v1", "Pong-v5"
OFF_POLICY = ("crossq", "ddpg", "dqn", "redq", "sac", "td3", "tqc")


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)


@pytest.fixture
def updates(monkeypatch):
    """The learner, batch, learning rate and outputs of every update."""
    seen, step = [], Learner.step

    def spy(self, batch):
        outputs = step(self, batch)
        lr = self.optimizer.param_groups[0]["lr"]
        seen.append({"learner": self, "batch": batch, "lr": lr, "outputs": outputs})
        return outputs

    monkeypatch.setattr(Learner, "step", spy)
    return seen


@pytest.fixture
def tiny(tmp_path):
    def make(algorithm, env, **changes):
        settings = {
            "frames": 64, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "channels": (2, 2),
            "eval_episodes": 1, "compile": False, "progress": False, "out": str(tmp_path / "run"),
        }  # fmt: skip
        if algorithm in OFF_POLICY:
            settings |= {"init_random_frames": 16, "batch_size": 8, "updates_per_frame": 0.125}
        if algorithm == "ppo":
            settings |= {"epochs": 2, "minibatch_size": 8}
        if env.endswith("-v5"):
            pytest.importorskip("envpool")
        return find_recipe(algorithm).defaults(env, **settings | changes)

    return make


def train(config):
    return find_recipe(config.algorithm).train(config)


def collector_of(config):
    return find_recipe(config.algorithm).make_collector(config)


CASES = [
    ("dqn", CARTPOLE, {}, "DQNLoss"),
    ("dqn", CARTPOLE, {"double_dqn": False, "n_step": 1, "target_period": None}, "DQNLoss"),
    ("dqn", "FrozenLake-v1", {"dueling": True, "loss_function": "smooth_l1"}, "DQNLoss"),
    ("dqn", CARTPOLE, {"distribution": "c51", "dueling": True}, "DistributionalDQNLoss"),
    ("dqn", CARTPOLE, {"distribution": "qr", "prioritized": True}, "QRDQNLoss"),
    ("ddpg", PENDULUM, {"noise": "ou"}, "DDPGLoss"),
    ("td3", PENDULUM, {"prioritized": True, "backend": "gymnasium"}, "TD3Loss"),
    ("sac", PENDULUM, {"target_entropy": -0.5, "observe": (0, 1)}, "SACLoss"),
    ("sac", CARTPOLE, {"fixed_alpha": True, "alpha_init": 0.0}, "DiscreteSACLoss"),
    ("redq", PENDULUM, {"num_critics": 3}, "REDQLoss"),
    ("tqc", PENDULUM, {"num_critics": 3, "prioritized": True}, "TQCLoss"),
    ("crossq", PENDULUM, {"critic_sizes": (16,)}, "CrossQLoss"),
    ("a2c", PENDULUM, {}, "A2CLoss"),
    ("reinforce", CARTPOLE, {}, "ReinforceLoss"),
    ("reinforce", CARTPOLE, {"baseline": False}, "ReinforceLoss"),
    ("ppo", CARTPOLE, {"recurrent": "lstm", "observe": (0, 2)}, "ClipPPOLoss"),
    ("ppo", PENDULUM, {"recurrent": "gru", "recompute_advantage": True}, "ClipPPOLoss"),
]


@pytest.mark.parametrize(("algorithm", "env", "changes", "loss"), CASES, ids=str)
def test_a_run_trains_its_policy_and_eval_repeats_its_score(
    tiny, updates, capsys, algorithm, env, changes, loss
):
    config = tiny(algorithm, env, **changes)
    summary = train(config)
    assert type(updates[0]["learner"].loss).__name__ == loss
    assert summary["frames"] == 64

    torch.manual_seed(config.seed)
    with collector_of(config) as collector:
        untrained = list(collector.policy.parameters())
    trained = list(load_policy(config.out)[0].policy.parameters())
    assert not any(a.equal(b) for a, b in zip(untrained, trained, strict=True))
    assert all(torch.dist(a, b) < 0.5 for a, b in zip(untrained, trained, strict=True))

    assert main(["eval", config.out, "--episodes", "1"]) == 0
    assert capsys.readouterr().out.split()[-1] == f"{summary['eval_return']:.2f}"


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [("dqn", CARTPOLE, {"dueling": True}), ("ppo", CARTPOLE, {"recurrent": "gru", "seq_len": 2})],
)
def test_chains_of_modules_trace(tiny, algorithm, env, changes):
    assert train(tiny(algorithm, env, compile=True, observe=(0, 2), **changes))["compiled"]


@pytest.mark.parametrize(("algorithm", "env"), [("dqn", CARTPOLE), ("td3", PENDULUM)])
def test_exploration_is_on_in_training_and_off_in_the_saved_policy(tiny, algorithm, env):
    with collector_of(tiny(algorithm, env)) as collector:
        rows = collector.env.reset()[:1].expand(64)
        with set_interaction_type("random"):
            assert len(collector.policy(rows.clone())["action"].unique()) > 1
        actions = collector.inference_policy()(rows.clone())["action"].float()
    assert actions.allclose(actions[0], atol=1e-6)


def test_the_replay_loop_keeps_its_schedules(tiny, updates, monkeypatch):
    sent, update_priority = [], ReplayBuffer.update_priority

    def spy(self, index, priority):
        sent.append((self.sampler.beta, priority))
        update_priority(self, index, priority)

    monkeypatch.setattr(ReplayBuffer, "update_priority", spy)
    changes = {"updates_per_frame": 1 / 32, "frames": 128, "init_random_frames": 32, "lr": 0.008}
    config = tiny("dqn", CARTPOLE, prioritized=True, eps_fraction=2.0, eps_end=0.0, **changes)
    train(config)
    # Updates fall due with the 4th, 6th and 8th of 8 batches.
    assert [update["lr"] for update in updates] == pytest.approx([0.005, 0.003, 0.001])
    assert [beta for beta, _ in sent] == pytest.approx([0.625, 0.775, 0.925])
    assert sent[-1][1].equal(updates[-1]["outputs"]["td_error"])
    assert load_policy(config.out)[0].policy[-1].eps == 0.5


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({}, [0.3875, 0.275, 0.1625, 0.05, 0.05, 0.05, 0.05]),
        ({"recurrent": "gru", "seq_len": 2, "burn_in": 0}, [0.3875, 0.275, 0.1625, *[0.05] * 4]),
        (values_before(sac.Config), [0.5] * 7),
        ({"target_entropy": 0.3 * math.log(2)}, [0.3] * 7),
    ],
    ids=["default", "memory", "an older run", "a given target"],
)
def test_the_entropy_target_of_a_choice_falls(tiny, monkeypatch, changes, targets):
    seen, step = [], Learner.step

    def spy(self, batch):
        (log_alpha,) = (v.item() for k, v in self.loss.named_parameters() if "log_alpha" in k)
        outputs = step(self, batch)
        seen.append(float(outputs["entropy"] - outputs["loss_alpha"] / log_alpha) / math.log(2))
        return outputs

    monkeypatch.setattr(Learner, "step", spy)
    train(tiny("sac", CARTPOLE, frames=128, updates_per_frame=1 / 16, **changes))
    assert seen == pytest.approx(targets, abs=1e-5)


def test_n_step_samples_use_the_runs_discount(tiny, updates):
    train(tiny("dqn", CARTPOLE, n_step=3, gamma=0.5))
    after = torch.cat([update["batch"]["next"] for update in updates])
    assert after["reward"].max() == 1.75
    assert after["reward"].allclose(2 * (1 - after["discount"]))


@pytest.mark.parametrize("save_buffer", [False, True])
def test_a_finished_run_keeps_its_buffer_unless_told_not_to(tiny, tmp_path, save_buffer):
    config = tiny("sac", PENDULUM, save_buffer=save_buffer)
    train(config)
    folder = tmp_path / "run" / "checkpoint"
    saved = json.loads((folder / "checkpoint.json").read_text())["objects"]
    assert ("buffer" in saved) == save_buffer
    if save_buffer:
        with config.make_training_env() as env, config.make_buffer(env) as buffer:
            load(folder, buffer=buffer)
            cosine, sine, _ = buffer[torch.arange(64)]["observation"].unbind(-1)
        assert (cosine**2 + sine**2).allclose(torch.ones(64))  # They are raw.


def test_clipping_changes_what_is_learned_but_not_what_is_reported(tiny, updates, tmp_path):
    settings = {"clip_rewards": True, "normalize_rewards": False, "n_step": 1}
    train(tiny("ddpg", PENDULUM, frames=400, steps=100, **settings))
    assert min(update["batch"]["next", "reward"].min() for update in updates) == -1
    with (tmp_path / "run" / "metrics.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["train_return"]) < -200


class OneLegalMove(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(action_mask=gymnasium.spaces.MultiBinary(3))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = self.np_random.integers(3)
        return {"action_mask": np.eye(3, dtype=np.int8)[self.legal]}, {}

    def step(self, action):
        assert action == self.legal
        return self.reset()[0], 1.0, False, False, {}


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "ppo"])
def test_no_action_is_illegal_under_a_gymnasium_mask(tiny, monkeypatch, algorithm):
    spec = gymnasium.envs.registration.EnvSpec("Moves-v0", OneLegalMove, max_episode_steps=4)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert train(tiny(algorithm, spec.id))["eval_return"] == 4


def test_a_policy_cannot_see_what_observe_hides(tiny):
    with collector_of(tiny("sac", PENDULUM, observe=(0, 1))) as collector:
        policy = collector.inference_policy()
    seen = torch.tensor([[1.0, 0.0, 0.0], [1.0, 0.0, 5.0], [0.0, 1.0, 0.0]])
    still, moving, turned = (policy(TensorDict(observation=row))["action"] for row in seen)
    assert still == moving != turned


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_recurrent_updates_replay_the_states_that_acted(tiny, updates, recurrent):
    train(tiny("ppo", CARTPOLE, recurrent=recurrent, seq_len=4, lr=1e-12))
    assert {update["batch"].shape for update in updates} == {(2, 4)}
    loss = updates[0]["learner"].loss
    for update in updates:
        batch = update["batch"]
        assert loss.actor(batch.clone())["features"].allclose(batch["features"], atol=1e-5)
    assert loss.actor[1] is loss.critic[1]


@pytest.mark.parametrize(("algorithm", "changes"), [("dqn", {"dueling": True}), ("ppo", {})])
def test_atari_is_learned_from_bytes(tiny, updates, monkeypatch, algorithm, changes):
    result = TensorDict({"return": torch.zeros(1)})
    monkeypatch.setattr("rlkit.training.runs.run.play", lambda *arguments: result)
    config = tiny(algorithm, PONG, frames=32, **changes)
    train(config)
    frames = updates[-1]["batch"]["observation"]
    assert (frames.dtype, frames.shape) == (torch.uint8, (8, 4, 84, 84))
    policy = load_policy(config.out)[0]
    assert any(isinstance(module, ConvNet) for module in policy.modules())
    assert policy(TensorDict(observation=frames, batch_size=[8]))["action"].shape == (8,)


def test_lives_end_episodes_in_training_only(tiny):
    config = tiny("dqn", "Breakout-v5")
    for training, lives in [(True, 4), (False, 0)]:
        with config.make_env(1, training=training, info_keys=["lives"]) as env:
            env.set_seed(0)
            assert env.rollout(2000)["next", "lives"].flatten()[-1] == lives


def test_images_may_have_their_channels_last_and_come_with_vectors():
    first, last = (Bounded(0, 255, shape, torch.uint8) for shape in [(3, 40, 48), (40, 48, 3)])
    images, vectors, outputs = first.rand(5), torch.randn(5, 2), []
    for spec, value in [(first, images), (last, images.permute(0, 2, 3, 1))]:
        torch.manual_seed(1)
        net = make_network([spec, Unbounded(2)], 1, [8], channels=[2], num_members=3)
        outputs.append(net(value, vectors))
    assert outputs[0].shape == (5, 3, 1)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "message"),
    [
        ("dqn", PENDULUM, {}, "dqn needs one discrete action.*Use sac, td3"),
        ("ddpg", CARTPOLE, {}, "ddpg needs one continuous action.*Use dqn"),
        ("td3", CARTPOLE, {}, "td3 needs one continuous action"),
        ("redq", CARTPOLE, {}, "redq needs one continuous action"),
        ("tqc", CARTPOLE, {}, "tqc needs one continuous action"),
        ("tqc", PENDULUM, {"drop_quantiles": 25}, "drop_quantiles must be from 0 to 24"),
        ("crossq", CARTPOLE, {}, "crossq needs one continuous action"),
        ("crossq", PENDULUM, {"tau": 0.1}, "no target networks"),
        ("crossq", PENDULUM, {"batch_size": 1}, "batch_size must be above 1"),
        ("dqn", CARTPOLE, {"network": "droq"}, "are for critics"),
        ("dqn", CARTPOLE, {"critic_sizes": (8,)}, "are for critics"),
        ("sac", PENDULUM, {"droq_dropout": 0.1}, "Set network to droq"),
        ("sac", PENDULUM, {"network": "droq", "droq_dropout": 1.0}, "below 1"),
        ("sac", PENDULUM, {"network": "simba", "hidden_sizes": (8, 4)}, "all have one width"),
        ("sac", PENDULUM, {"init_random_frames": 64}, "Nothing would be learned"),
        ("dqn", CARTPOLE, {"updates_per_frame": 0.001}, "gives no update"),
        ("sac", CARTPOLE, {"target_entropy": -1.0}, "from 0 to 0.693"),
        ("sac", CARTPOLE, {"target_entropy": 3.0}, "from 0 to 0.693"),
        ("sac", CARTPOLE, {"final_entropy": 1.5}, "share from 0 to 1"),
        ("dqn", CARTPOLE, {"observe": (0, 4)}, r"observe=\(0, 4\)"),
        ("dqn", CARTPOLE, {"episodic_life": True}, "Atari"),
        ("dqn", CARTPOLE, {"distribution": "iqn"}, "distribution must be one of"),
        ("dqn", CARTPOLE, {"distribution": "c51", "v_min": 200.0, "v_max": 10.0}, "rising"),
        ("dqn", CARTPOLE, {"hidden_sizes": ()}, "hidden_sizes is empty"),
        ("dqn", PONG, {"channels": (2, 2, 2, 2)}, "one to three"),
        ("dqn", CARTPOLE, {"tau": 0.1}, "Set target_period to None"),
        ("sac", CARTPOLE, {"alpha_init": 0.0}, "or 0 with fixed_alpha"),
        ("ppo", "Navigation-v0", {"backend": "native"}, "trains one agent.*Use mappo"),
        ("ppo", CARTPOLE, {"recurrent": "lstm", "seq_len": 3}, "seq_len=3 must divide"),
    ],
)
def test_bad_settings_are_refused_before_a_folder_is_made(
    tiny, tmp_path, algorithm, env, changes, message
):
    with pytest.raises(ValueError, match=message):
        train(tiny(algorithm, env, **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_a_continuous_action_may_be_unbounded(tiny, monkeypatch, algorithm):
    def make():
        env = gymnasium.make(PENDULUM).unwrapped
        env.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        return env

    spec = gymnasium.envs.registration.EnvSpec("Free-v0", make, max_episode_steps=4)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert train(tiny(algorithm, spec.id))["updates"] == 6


def test_flags_reach_the_run(tmp_path):
    flags = "--recurrent gru --observe 0 2 --frames 16 --num-envs 1 --steps 16 --epochs 1"
    flags += " --eval-episodes 1 --no-compile --no-progress"
    assert main(["train", "ppo", CARTPOLE, *flags.split(), "--out", str(tmp_path)]) == 0
    settings = json.loads((tmp_path / "config.json").read_text())
    assert (settings["recurrent"], settings["observe"]) == ("gru", [0, 2])


def test_a_seed_repeats_a_run(tiny, updates, tmp_path):
    config, norms = tiny("sac", PENDULUM), []
    for index, seed in enumerate([5, 5, 6]):
        train(replace(config, seed=seed, out=str(tmp_path / str(index))))
        norms.append(updates[-1]["outputs"]["grad_norm"])
    assert norms[0] == norms[1] != norms[2]
