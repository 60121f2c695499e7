"""The flags `--her`, `--rnd` and `--recurrent`."""

import csv
from statistics import mean

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.data import save_dataset
from rlkit.envs import make_env
from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Learner, export_policy, read_checkpoint

from .goal_envs import Bits, DeepSea, Rover, Slider

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
TINY = {
    "frames": 64, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "eval_episodes": 1, "epochs": 1,
    "init_random_frames": 16, "batch_size": 16, "updates_per_frame": 0.125, "minibatch_size": 8,
    "compile": False, "max_episode_steps": 12, "out": "run",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *_: None)


@pytest.fixture
def batches(monkeypatch):
    """What every update has learned from."""
    seen, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, td: seen.append(td) or step(self, td))
    return seen


def train(algorithm, env, **changes):
    recipe = find_recipe(algorithm)
    return recipe.train(recipe.defaults(env, progress=False, **changes))


def tiny(algorithm, env, **changes):
    known = find_recipe(algorithm).Config.__dataclass_fields__
    return train(algorithm, env, **{k: v for k, v in TINY.items() if k in known} | changes)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [("sac", {"prioritized": True}), ("td3", {}), ("tqc", {}), ("crossq", {}), ("ddpg", {})],
)
def test_hindsight_rewards_an_env_whose_one_goal_was_never_met(batches, algorithm, changes):
    tiny(algorithm, Rover, her=True, **changes)
    after = torch.cat(batches)["next"]
    there = (after["achieved_goal"] - after["desired_goal"]).norm(dim=-1, keepdim=True) < 40
    assert 0 < there.sum() < there.numel()
    assert there.equal(after["terminated"])
    assert there.equal(after["reward"] > 0)
    assert after["reward"].max() < 4  # Its scale is that of the relabelled rewards.
    # Standardised by the goals of the episodes, which never vary, the goal would be invisible.
    policy, place = load_policy("run")[0], np.array([1000.0, 1000.0])
    one, other = ({"achieved_goal": place, "desired_goal": place + gap} for gap in (-90, 90))
    assert (policy.predict(one) != policy.predict(other)).all()


def test_c51_makes_room_for_relabelled_returns():
    class Paid(Bits):
        def compute_reward(self, *goals):
            return super().compute_reward(*goals) + 1

        def step(self, action):
            seen, reward, _, cut, info = super().step(action)
            return seen, reward, False, cut, info

    tiny("dqn", Paid, her=True, distribution="c51", dueling=False, normalize_rewards=False)
    learned = read_checkpoint("run/checkpoint", "learner")["learner"]["loss"]
    assert learned["value_network.module.0.support"][-1] >= 1 / (1 - 0.95)


def test_prior_data_keeps_its_own_goals(batches):
    with make_env(Slider, seed=0, max_episode_steps=5) as env:
        save_dataset(data := env.rollout(20, break_when_any_done=False)[0], "data")
    tiny("sac", Slider, her=True, prior_data="data")
    own, prior = torch.stack(batches).chunk(2, 1)
    assert torch.isin(prior["desired_goal"], data["desired_goal"]).all()
    assert (own["goal_index"] >= 0).any()
    assert (prior["goal_index"] == -1).all()


def test_a_distance_stands_in_for_the_reward_that_envpool_lacks(batches):
    pytest.importorskip("envpool")
    fetch = {"her": True, "backend": "envpool", "normalize_rewards": False}
    with pytest.raises(ValueError, match=r"lacks on the envpool backend.*goal_distance"):
        tiny("sac", "FetchReach-v4", **fetch)
    with pytest.raises(ValueError, match="reward -1, but compute_reward gives 0"):
        tiny("sac", "FetchReach-v4", goal_distance=0.5, **fetch)
    tiny("sac", "FetchReach-v4", goal_distance=0.05, **fetch)
    assert torch.cat(batches)["next", "reward"].unique().tolist() == [-1, 0]


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "message"),
    [
        ("sac", PENDULUM, {"her": True}, 'needs the observations "achieved_goal", "desired_goal"'),
        ("dqn", Bits, {"her": True, "wrappers": [doubled]}, "reward -2, but compute_reward gives"),
        ("dqn", Bits, {"her": True, "n_step": 3}, "Set n_step to 1"),
        ("dqn", Bits, {"her": True, "frame_stack": 2}, "Set frame_stack to 1"),
        ("dqn", Bits, {"her": True, "her_share": 1.5}, r"share must be .* in \[0, 1\]"),
        ("dqn", Bits, {"her": True, "goal_distance": 1.0}, "has its own compute_reward"),
        ("dqn", Bits, {"her": True, "recurrent": "gru"}, "learns from slices"),
        ("dqn", Bits, {"her_share": 0.5}, "no effect without her"),
        ("sac", PENDULUM, {"recurrent": "gru", "prior_data": "data"}, "learns from slices"),
        ("sac", PENDULUM, {"recurrent": "gru", "seq_len": 5}, "must divide batch_size=16"),
        ("sac", PENDULUM, {"burn_in": 9}, "no effect without recurrent"),
        ("ppo", PENDULUM, {"rnd_coeff": 1.0}, "no effect without rnd"),
        ("ppo", PENDULUM, {"rnd": True, "rnd_gamma": 1.5}, "gamma must be a number from 0 to 1"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused_before_a_folder_is_made(
    tmp_path, algorithm, env, changes, message
):
    with pytest.raises(ValueError, match=message):
        tiny(algorithm, env, **changes)
    assert not (tmp_path / "run").exists()


class Clashing(gymnasium.Env):
    """Its observations have the names that a memory and a bonus use, and it has a mask."""

    names = "features", "encoded", "previous_action", "recurrent_state", "bonus", "bonus_value"
    names += "mask", "bonus_value_target"
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(names, gymnasium.spaces.Box(0, 1, (1,))),
        action_mask=gymnasium.spaces.MultiBinary(3),
    )
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.illegal = self.np_random.integers(3)
        seen = {name: self.np_random.random(1, np.float32) for name in self.names}
        return seen | {"action_mask": 1 - np.eye(3, dtype=np.int8)[self.illegal]}, {}

    def step(self, action):
        assert action != self.illegal
        return self.reset()[0], 1.0, False, False, {}


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("dqn", {"recurrent": "gru", "dueling": True, "noisy": True, "n_step": 3}),
        ("dqn", {"recurrent": "lstm", "distribution": "c51", "prioritized": True}),
        ("sac", {"recurrent": "gru", "network": "simba"}),
        ("ppo", {"rnd": True, "recompute_advantage": True, "epochs": 2}),
        ("ppo", {"rnd": True, "recurrent": "gru"}),
    ],
)
def test_observations_keep_their_names_and_returns_hold_no_bonus(batches, algorithm, changes):
    assert tiny(algorithm, Clashing, **changes)["eval_return"] == 12
    with open("run/metrics.csv") as file:
        assert {float(row["train_return"] or 12) for row in csv.DictReader(file)} == {12}
    for batch in batches:
        assert all(batch[name].shape[-1] == 1 for name in Clashing.names)
        assert {*Clashing.names} <= {*batch["next"].keys()}


@pytest.mark.parametrize(("algorithm", "env"), [("dqn", CARTPOLE), ("sac", PENDULUM)])
def test_a_memory_learns_from_the_actions_and_states_of_its_episodes(batches, algorithm, env):
    tiny(algorithm, env, recurrent="lstm", memory_size=4, seq_len=4, burn_in=2)
    batch = torch.cat(batches)
    assert batch.shape[1] == 6
    actions = torch.eye(2)[batch["action"]] if algorithm == "dqn" else batch["action"]
    assert batch["next", "previous_action"].equal(actions)  # Also of the random ones.
    assert batch["recurrent_state_h"].any(-1).equal(~batch["is_init"])


@pytest.mark.parametrize(
    "file", ["policy.pt2", pytest.param("policy.onnx", marks=pytest.mark.slow)]
)
def test_an_exported_memory_acts_as_the_run_does(file):
    tiny("sac", PENDULUM, recurrent="gru", memory_size=4)
    policy = load_policy("run")[0]
    runtime = pytest.importorskip("onnxruntime") if file.endswith("onnx") else None
    ports = export_policy(policy, file)
    if runtime:
        session, names = runtime.InferenceSession(file), [port["name"] for port in ports["outputs"]]
    else:
        module = torch.export.load(file).module()
    states = [port for port in ports["inputs"] if port["role"] == "state"]
    state = {port["name"]: torch.zeros(1, *port["shape"]) for port in states}
    seen, actions = torch.tensor([[1.0, 0.0, 0.5]]), set()
    for step in range(3):
        inputs = {"observation": seen, "is_init": torch.tensor([[step == 0]]), **state}
        if runtime:
            results = session.run(None, {name: value.numpy() for name, value in inputs.items()})
            outputs = dict(zip(names, map(torch.from_numpy, results), strict=True))
        else:
            outputs = module(**inputs)
        state = {name: outputs[f"next_{name}"] for name in state}
        actions.add(action := outputs["action"].item())
        assert policy.predict(seen[0].numpy()) == pytest.approx(action, abs=1e-5)
    assert len(actions) == 3


@pytest.mark.parametrize(("recurrent", "counts"), [(None, (162, 200)), ("gru", (32, 34))])
def test_the_statistics_before_a_memory_settle_early(recurrent, counts):
    tiny("ppo", PENDULUM, recurrent=recurrent, frames=160, backend="native")
    saved = read_checkpoint("run/checkpoint", "policy")["policy"]
    (count,) = (value for key, value in saved.items() if key.endswith("moments.0.count"))
    assert counts[0] <= count <= counts[1]


@pytest.mark.parametrize(
    ("env", "changes", "standardised"),
    [
        (CARTPOLE, {}, True),
        (CARTPOLE, {"recurrent": "gru"}, False),
        (CARTPOLE, {"recurrent": "gru", "normalize_rewards": False}, True),
        (CARTPOLE, {"recurrent": "gru", "rnd": True}, True),
        ("Pong-v5", {"recurrent": "gru"}, True),
    ],
    ids=str,
)
def test_a_memory_learns_from_raw_advantages_if_rewards_are_scaled(env, changes, standardised):
    if env == "Pong-v5":
        pytest.importorskip("envpool")
    config = find_recipe("ppo").defaults(env, **changes)
    assert config.loss_options["normalize_advantage"] is standardised


SHORT = {"frames": 50_000, "steps": 256, "lr": 3e-4, "eval_episodes": 20}
QUICK = {"target_period": 15, "lr": 5e-4, "burn_in": 12}
FETCH = {"backend": "envpool", "goal_distance": 0.05, "hidden_sizes": (64, 64), "steps": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "figure", "lowest", "highest"),
    [
        ("sac", "FetchReach-v4", {"her": True, "frames": 6000, **FETCH}, "success", 0.95, 1),
        ("dqn", Bits, {"her": True, "frames": 50_000}, "success", 0.9, 1),
        ("dqn", Bits, {"gamma": 0.95, "frames": 50_000}, "success", 0, 0.1),
        ("ppo", "MountainCarContinuous-v0", {"rnd": True, **SHORT}, "return", 90, 100),
        ("ppo", "MountainCarContinuous-v0", SHORT, "return", -100, 0),
        ("ppo", DeepSea, {"rnd": True, "frames": 50_000}, "success", 0.6, 1),
        ("ppo", DeepSea, {"normalize_rewards": False, **SHORT}, "success", 0, 0),
        ("dqn", CARTPOLE, {"recurrent": "lstm", "observe": (0, 2), **QUICK}, "return", 400, 500),
        ("sac", PENDULUM, {"recurrent": "gru", "observe": (0, 1)}, "return", -250, 0),
    ],
    ids=str,
)
def test_the_mean_of_three_seeds(algorithm, env, changes, figure, lowest, highest):
    if changes.get("backend"):
        pytest.importorskip("envpool")
    runs = [train(algorithm, env, seed=seed, out=str(seed), **changes) for seed in range(3)]
    assert lowest <= mean(run[f"eval_{figure}"] for run in runs) <= highest
