"""A run chooses between its policy's mode and sampling, and all that uses the policy follows."""

import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rlkit.cli import main
from rlkit.collectors import evaluate
from rlkit.recipes import collect_dataset, load_policy, ppo
from rlkit.training import SavedRun, estimate_return, read_checkpoint
from rlkit.training.runs import scores
from rlkit.training.runs.acting import choose
from rlkit.training.runs.video import record

LIMIT = 24


class Corridor(gymnasium.Env):
    """Three cells that look alike, and in the second left and right are switched.

    Always left stays in the first cell, and always right goes back and forth between the first
    two. So no policy without memory or chance earns the 1 that lies beyond the third.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(2)
    replay_safe = True

    def __init__(self, lit=False, toll=0.0, render_mode=None):
        self.lit, self.toll, self.render_mode = lit, toll, render_mode

    def look(self):
        return np.float32(np.arange(3) == self.cell * self.lit)

    def render(self):
        return np.full((2, 2, 3), 80 * self.cell, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.time = 0
        return self.look(), {"cost": 0.0}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if action != (self.cell == 1) else -1))
        self.time += 1
        out = self.cell == 3
        return self.look(), float(out), out, self.time == LIMIT, {"cost": self.toll * out}


class Lever(gymnasium.Env):
    """The corridor, in which a lever's side is the action."""

    observation_space = Corridor.observation_space
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.corridor = Corridor()
        return self.corridor.reset(seed=seed)

    def step(self, action):
        assert abs(action[0]) <= 1
        return self.corridor.step(int(action[0] > 0))


def two_corridors():
    """Two agents, each in a corridor of its own."""

    class Both(pytest.importorskip("pettingzoo").ParallelEnv):
        metadata, possible_agents = {}, ["walker_0", "walker_1"]

        def observation_space(self, agent):
            return Corridor.observation_space

        def action_space(self, agent):
            return Corridor.action_space

        def reset(self, seed=None, options=None):
            self.agents, self.envs = [*self.possible_agents], {}
            seen = {a: self.envs.setdefault(a, Corridor()).reset()[0] for a in self.agents}
            return seen, {agent: {} for agent in seen}

        def step(self, actions):
            steps = {agent: self.envs[agent].step(actions[agent]) for agent in self.agents}
            self.agents = [agent for agent, step in steps.items() if not any(step[2:4])]
            return tuple({agent: step[n] for agent, step in steps.items()} for n in range(5))

    return Both()


def success_of_a_coin():
    """The chance that tossing a fair coin leads out in time, from the chain's matrix."""
    chain = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 2]]) / 2
    return np.linalg.matrix_power(chain, LIMIT)[0, 3]


def printed_return(capsys, *arguments):
    assert main(["eval", *arguments]) == 0
    return float(capsys.readouterr().out.split()[-1])


def predicted_return(policy, episodes=20):
    total, env = 0.0, Corridor()
    for _ in range(episodes):
        (observation, _), done = env.reset(), False
        while not done:
            observation, reward, *ends, _ = env.step(policy.predict(observation))
            total, done = total + reward, any(ends)
    return total / episodes


def test_a_mode_that_loops_gives_way_to_sampling_wherever_the_policy_is_used(train, capsys):
    summary = train("ppo", Corridor, eval_episodes=100, out="run")
    assert summary["act_by"] == SavedRun("run").act_by == "sampling"
    assert summary["eval_return"] == pytest.approx(success_of_a_coin(), abs=0.1)
    assert printed_return(capsys, "run") == pytest.approx(summary["eval_return"])
    assert printed_return(capsys, "run", "--act-by", "mode") == 0

    torch.manual_seed(0)
    policy, config = load_policy("run")
    assert predicted_return(policy) > 0.6
    assert evaluate(config.make_env(10), policy, seed=0)["return"].mean() > 0.5
    assert evaluate(config.make_env(10), policy, deterministic=True)["return"].sum() == 0
    assert predicted_return(load_policy("run", act_by="mode")[0], 2) == 0
    policy.act_by = "sample"
    with pytest.raises(ValueError, match='"mode" or "sampling"'):
        policy.predict(np.zeros(3))

    assert main(["train", "ppo", "--out", "run", "--resume"]) == 0
    assert "acts by sampling" in capsys.readouterr().out


def test_a_video_shows_the_policy_as_it_was_scored(train):
    image = pytest.importorskip("PIL.Image")
    policy, config = load_policy(train("ppo", Corridor, act_by="sampling")["out"])
    with image.open(record(config, policy, 0, Path())) as video:
        video.seek(video.n_frames - 1)
        assert video.convert("L").getpixel((0, 0)) == 160


def test_the_mode_is_kept_where_the_policy_sees_enough(train):
    options = {"frames": 512, "lr": 0.03, "epochs": 2, "gamma": 0.8, "eval_episodes": 20}
    summary = train("ppo", Corridor, env_kwargs={"lit": True}, **options)
    assert (summary["act_by"], summary["eval_return"], summary["eval_length"]) == ("mode", 1, 3)


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "expected"),
    [
        ("sac", Lever, {}, "sampling"),
        ("mappo", two_corridors, {"central_critic": False}, "sampling"),
        ("dqn", Corridor, {}, "mode"),
        ("td3", Lever, {}, "mode"),
        ("dqn", Corridor, {"act_by": "sampling", "eps_end": 1.0}, "sampling"),
        ("ppo", Corridor, {"act_by": "mode"}, "mode"),
        ("ppo-lag", Corridor, {"cost_key": "cost", "cost_limit": 0.5}, "sampling"),
        (
            "ppo-lag",
            Corridor,
            {"cost_key": "cost", "cost_limit": 0.5, "env_kwargs": {"toll": 1.0}},
            "mode",
        ),
    ],
)
def test_only_a_learned_distribution_that_keeps_to_the_cost_limit_is_sampled_unasked(
    train, algorithm, env, changes, expected
):
    summary = train(algorithm, env, eval_episodes=20, **changes)
    assert summary["act_by"] == load_policy(summary["out"])[0].act_by == expected
    assert (summary["eval_return"] > 0) == (expected == "sampling")


def test_an_offline_run_chooses_if_it_has_an_env_and_samples_within_the_bounds(train):
    collect_dataset(train("sac", Lever)["out"] + ":random", "log", frames=600)
    played = train("iql", Lever, dataset="log", eval_episodes=20)
    assert (played["act_by"], played["eval_return"] > 0.5) == ("sampling", True)
    assert train("iql", "", dataset="log", estimate_updates=2)["act_by"] == "mode"


def test_an_estimate_is_of_the_policy_as_it_acts(train):
    run = train("ppo", Corridor, act_by="sampling")["out"]
    collect_dataset(run, "log", frames=600, deterministic=True)
    for act_by, differing in ("mode", 0), ("sampling", 0.5):
        policy = load_policy(run, act_by=act_by)[0]
        found = estimate_return(policy, "log", updates=2, compile=False)["action_distance"]
        assert found == pytest.approx(differing, abs=0.1)


@pytest.fixture
def played(monkeypatch):
    """The seed, the number of episodes and the way of acting of each evaluation."""
    calls = []

    def spy(env, policy, episodes, **options):
        calls.append((options["seed"], episodes, options["deterministic"]))
        return evaluate(env, policy, episodes, **options)

    monkeypatch.setattr(scores, "evaluate", spy)
    return calls


def test_the_choice_is_made_on_a_few_episodes_of_its_own(tiny, played):
    ppo.train(config := tiny("ppo", Corridor, eval_episodes=100))
    *choosing, final = played
    assert final[:2] == (config.eval_seed, 100)
    assert not {seed for seed, *_ in choosing} & {config.eval_seed, config.seed}
    assert [each[1:] for each in choosing] == [(10, True), (10, False)]


def test_the_best_policy_and_the_goal_go_by_the_choice_of_their_evaluation(tiny):
    rows = []
    config = tiny("ppo", Corridor, frames=320, eval_episodes=20, stop_at_return=0.5, keep_best=True)
    summary = ppo.train(config, rows.append)
    assert (summary["act_by"], summary["frames"], rows[-1]["eval_sampled"]) == ("sampling", 32, 1)
    assert min(summary["eval_return"], rows[-1]["eval_return"]) > 0.5


def test_a_run_keeps_its_choice_until_it_has_been_made_longer(tiny):
    ppo.train(config := tiny("ppo", Corridor, eval_episodes=20, resume=True))
    longer = replace(config, frames=128)
    with pytest.raises(ZeroDivisionError):
        ppo.train(longer, lambda row: 1 / 0)
    assert SavedRun(config.out).summary() is None
    assert load_policy(config.out)[0].act_by == "sampling"
    assert ppo.train(longer)["act_by"] == "sampling"


def test_a_run_from_before_the_choice_keeps_the_mode_when_it_is_made_longer(train):
    train("ppo", Corridor, eval_episodes=20, act_by="mode", out="run")
    settings = json.loads((file := Path("run/config.json")).read_text())
    del settings["act_by"]
    file.write_text(json.dumps(settings))
    assert main(["train", "ppo", "--out", "run", "--resume", "--frames", "96"]) == 0
    assert SavedRun("run").summary()["eval_return"] == 0


@pytest.mark.slow
def test_several_ranks_share_one_choice(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launch += ["--local-addr", "127.0.0.1"]
    flags = "--frames 128 --num-envs 2 --steps 16 --epochs 1 --no-compile --out run"
    command = [*launch, "-m", "rlkit", "train", "ppo", f"{Path(__file__).stem}:Corridor"]
    shutil.copy(__file__, ".")
    subprocess.run([*command, *flags.split()], check=True, timeout=300)
    assert SavedRun("run").summary()["eval_return"] > 0.5
    (other,) = Path("run/ranks").iterdir()
    assert SavedRun("run").act_by == read_checkpoint(other, "run")["run"]["act_by"] == "sampling"


def share_that_samples(mode, sampling, trials=300, **options):
    """`mode` and `sampling` draw the returns, and perhaps the costs, of so many episodes."""

    def play(act_by, count, again):
        drawn = (mode if act_by == "mode" else sampling)(count)
        return TensorDict(drawn if isinstance(drawn, dict) else {"return": drawn}, [count])

    torch.manual_seed(0)
    return np.mean([choose(play, 10, **options)[0] == "sampling" for _ in range(trials)])


def successes(chance):
    return lambda count: (torch.rand(count) < chance).float()


def costing(returns, cost):
    return lambda count: {"return": returns + torch.randn(count), "cost": cost + torch.randn(count)}


def test_the_mode_wins_ties_and_noise():
    assert share_that_samples(torch.ones, torch.ones, 1) == 0
    assert share_that_samples(torch.ones, lambda count: torch.ones(count) + 2e-7, 1) == 0
    assert share_that_samples(torch.randn, torch.randn) <= 0.02
    assert share_that_samples(successes(0.8), successes(0.8)) <= 0.02


def test_sampling_that_only_sometimes_succeeds_beats_a_mode_that_never_does():
    assert share_that_samples(torch.zeros, successes(0.4)) > 0.97


def test_a_mode_that_matches_the_returns_of_training_is_not_compared():
    assert share_that_samples(torch.ones, pytest.fail, 1, trained=[0.0, 1.0]) == 0


@pytest.mark.parametrize(
    ("mode", "sampling", "expected"),
    [((0, 0), (9, 5), 0), ((0, 9), (9, 7), 0), ((0, 0), (9, 3), 1), ((9, 7), (0, 3), 1)],
)
def test_keeping_to_a_cost_limit_comes_before_the_return(mode, sampling, expected):
    options = {"cost_limit": 5.0, "trained": [5.0]}
    found = share_that_samples(costing(*mode), costing(*sampling), 50, **options)
    assert math.isclose(found, expected, abs_tol=0.02)
