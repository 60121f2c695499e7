"""Starting a run from the weights and normalisers of another."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from rlkit.data import save_dataset
from rlkit.envs import make_env
from rlkit.recipes import load_policy, sac
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import SavedRun, load, read_checkpoint

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
RELEASED = Path(__file__).parents[2] / "released" / "0.1.0"
STILL = {"lr": 1e-20}


def train(config, callback=None):
    return find_recipe(config.algorithm).train(config, callback)


def saved(config, name):
    return read_checkpoint(SavedRun(config.out).checkpoint, name)[name]


def actions(folder, env):
    with make_env(env, 64, "native", seed=0) as made:
        seen = TensorDict(observation=made.reset()["observation"], batch_size=[64])
    return load_policy(folder)[0](seen)["action"]


@pytest.fixture
def start(tiny):
    """The settings of a short run, which leave its networks open if it has a source."""

    def make(algorithm, env, source=None, **changes):
        changes = {"max_episode_steps": 8, "out": "new" if source else "old"} | changes
        config = tiny(algorithm, env, init_from=source and str(source), **changes)
        if source and "hidden_sizes" not in changes:
            kept = {n: getattr(config, n) for n in config._chosen[1] - {"hidden_sizes"}}
            config = find_recipe(algorithm).defaults(env, **kept)
        return config

    return make


@pytest.fixture
def trained(start, tmp_path):
    def make(algorithm, env, **changes):
        if hasattr(find_recipe(algorithm).Config, "dataset"):
            with make_env(env, 1, "native", seed=0, max_episode_steps=8) as made:
                save_dataset(made.rollout(64, None, False)[0], tmp_path / "data")
            changes |= {"dataset": str(tmp_path / "data"), "updates": 8, "curve_points": 0}
        train(config := start(algorithm, env, lr=0.02, **changes))
        return config

    return make


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("old", "new", "env"),
    [
        ("ppo", "ppo", PENDULUM), ("dqn", "dqn", CARTPOLE), ("iql", "sac", PENDULUM),
        ("bc", "ppo", PENDULUM), ("sac", "td3", PENDULUM), ("ppo", "sac", CARTPOLE),
        slow("td3bc", "td3", PENDULUM), slow("cql", "sac", PENDULUM), slow("cql", "dqn", CARTPOLE),
        slow("bc", "iql", PENDULUM), slow("a2c", "impala", CARTPOLE), slow("sac", "tqc", PENDULUM),
        slow("crossq", "crossq", PENDULUM), slow("bc", "ppo", CARTPOLE),
    ],
)  # fmt: skip
def test_the_new_run_acts_as_the_old_one(start, trained, old, new, env):
    source = trained(old, env)
    data = {"dataset": source.dataset, "updates": 2} if new == "iql" else {"frames": 32}
    train(config := start(new, env, source.out, seed=1, **STILL, **data))
    assert SavedRun(config.out).settings["hidden_sizes"] == (8,)
    # Running statistics take in the new frames too.
    tolerance = 0.2 if old in ("ppo", "dqn", "a2c", "sac", "crossq") else 0.01
    gap = actions(config.out, env).float() - actions(source.out, env).float()
    assert gap.abs().mean() < tolerance


def test_critics_and_scales_are_taken_but_settings_counters_and_random_frames_are_not(
    start, trained
):
    source = trained("sac", PENDULUM)
    config = start("sac", PENDULUM, source.out, gamma=0.5, frames=32, num_envs=4, steps=4, **STILL)
    assert train(config)["updates"] == 2
    old, new = saved(source, "learner")["loss"], saved(config, "learner")["loss"]
    for key in (key for key in old if key.startswith("critics") and "layers" in key):
        torch.testing.assert_close([new[key], new[f"target_{key}"]], [old[key]] * 2)
    assert (new["log_alpha"], new["gamma"], new["_extra_state"]) == (old["log_alpha"], 0.5, 2)
    scales = saved(config, "scales")
    assert (scales["frames"], scales["moments.1.count"]) == (32, 128 + 32)


def test_q_learning_starts_without_random_actions(start, trained):
    source = trained("dqn", CARTPOLE, normalize_observations=False)
    config = start("dqn", CARTPOLE, source.out, frames=32, eps_end=0.0, eps_fraction=1.0, **STILL)
    train(config)
    rows = saved(config, "buffer")["contents"]["rows"][0]["columns"]
    seen = TensorDict(observation=rows["observation",], batch_size=[32])
    assert load_policy(source.out)[0](seen)["action"].equal(rows["action",])


def test_an_actor_waits_for_a_new_critic_also_across_a_resume(
    start, trained, at_frame, assert_same_run
):
    source = trained("bc", PENDULUM)
    options = {"frames": 256, "resume": True}
    whole, parts = (start("td3", PENDULUM, source.out, out=out, **options) for out in "ab")
    train(whole)
    at_frame(48, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(parts)
    first, held = (list(load_policy(each.out)[0].parameters()) for each in (source, parts))
    assert saved(parts, "learner")["updates"] == 4
    assert all(map(torch.equal, first, held))
    assert not any(map(torch.equal, first, load_policy(whole.out)[0].parameters()))
    shutil.rmtree(source.out)
    train(start("td3", PENDULUM, source.out, out="b", **options))
    assert_same_run(whole.out, parts.out)


def test_a_new_critic_is_shown_long_bursts_of_random_actions(start, trained):
    source = trained("bc", PENDULUM)
    options = {"frames": 1024, "num_envs": 1, "steps": 8, "buffer_size": 1024, "sigma": 0.0}
    train(config := start("td3", PENDULUM, source.out, **STILL | options))
    rows = saved(config, "buffer")["contents"]["rows"][0]["columns"]
    seen = TensorDict(observation=rows["observation",], batch_size=[1024])
    torque = 2 * rows["action",]  # The buffer holds actions between -1 and 1.
    random = (load_policy(source.out)[0](seen)["action"] - torque).abs()[:, 0] > 0.01
    assert random[256:320].sum() > 60
    assert not random[64:256].any()
    assert not random[320:].any()


@pytest.mark.parametrize(
    ("name", "new"), [("on-policy", "ppo"), ("off-policy", "sac"), ("offline", "td3")]
)
def test_a_run_of_the_first_release_is_a_source(start, name, new):
    config = start(new, PENDULUM, RELEASED / name, frames=32, **STILL)
    train(config)
    old, found = (list(load_policy(run)[0].parameters()) for run in (RELEASED / name, config.out))
    torch.testing.assert_close(found, old[: len(found)])  # TD3 has no use for a log-std.
    gap = actions(config.out, PENDULUM) - actions(RELEASED / name, PENDULUM)
    assert gap.abs().mean() < 0.05


def test_what_does_not_fit_is_refused_by_name_before_a_folder_is_made(start, trained, tmp_path):
    source = trained("ppo", CARTPOLE).out
    for algorithm, env, changes, message in [
        ("ppo", CARTPOLE, {"hidden_sizes": (4,)}, r"shape \(8, 4\).*hidden_sizes=\[8\], not \[4\]"),
        ("ppo", CARTPOLE, {"hidden_sizes": (8, 8)}, "2 tensors named weight, and this one has 3"),
        ("ppo", CARTPOLE, {"normalize_observations": False}, "normalize_observations=True"),
        ("ppo", PENDULUM, {}, r'"action" of shape \(\) with 2 choices, and this one has'),
        ("dqn", CARTPOLE, {}, "is an actor, and this one is a Q-network"),
    ]:
        with pytest.raises(ValueError, match=f"--init-from .* does not fit this run.*{message}"):
            train(start(algorithm, env, source, **changes))
    with pytest.raises(FileNotFoundError, match=r"--init-from .* is not a run folder"):
        train(start("ppo", CARTPOLE, tmp_path / "typo"))
    assert not (tmp_path / "new").exists()


def test_weights_of_the_right_shapes_that_act_otherwise_are_refused(start, trained):
    source = trained("sac", PENDULUM).out
    with pytest.raises(ValueError, match=r"gives another \"action\".*activation='relu'"):
        train(start("td3", PENDULUM, source, activation="tanh"))


def test_a_learner_that_was_loaded_by_hand_makes_its_updates(trained, tiny):
    source = trained("sac", PENDULUM)

    class Warm(sac.Config):
        def make_learner(self, loss, **options):
            learner = super().make_learner(loss, **options)
            load(SavedRun(source.out).checkpoint, learner=learner)
            return learner

    config = Warm(**{n: v for n, v in vars(replace(tiny("sac", PENDULUM))).items() if n[0] != "_"})
    sac.train(config)
    assert saved(config, "learner")["loss"]["_extra_state"] == 2 * 14


@pytest.mark.slow
def test_a_good_policy_stays_good(tmp_path):
    options = {"progress": False, "eval_episodes": 10, "curve_episodes": 10}
    sac.train(sac.defaults(PENDULUM, out=str(tmp_path / "good"), **options))
    for algorithm in ("sac", "td3", "ppo"):
        options |= {"init_from": str(tmp_path / "good"), "frames": 10_000, "curve_points": 5}
        config, rows = find_recipe(algorithm).defaults(PENDULUM, **options), []
        config.out = str(tmp_path / algorithm)
        train(config, rows.append)
        assert min(row.get("eval_return", 0) for row in rows) > -350  # Untrained, it is -1200.
