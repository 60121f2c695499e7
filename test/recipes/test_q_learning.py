"""PQN, QMIX and noisy DQN as recipes: on the engine, exported, and on envs of other kinds."""

from statistics import mean

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import set_interaction_type

from rlkit.cli import main
from rlkit.envs import PettingZooEnv
from rlkit.graphs.cpu.executable import Executable
from rlkit.recipes import dqn, load_policy, pqn, qmix

CARTPOLE, TWO_STEP = "CartPole-v1", "TwoStep-v0"
REPLAY = {"init_random_frames": 16, "batch_size": 8, "updates_per_frame": 0.25}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)

    def run(recipe, env, **changes):
        settings = {
            "frames": 64, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "eval_episodes": 1,
            "compile": False, "progress": False, "out": str(tmp_path / "run"),
        }  # fmt: skip
        settings |= {"epochs": 2, "minibatch_size": 8} if recipe is pqn else REPLAY
        return recipe.train(recipe.defaults(env, **settings | changes))

    return run


@pytest.mark.parametrize(
    ("recipe", "env", "changes"),
    [(pqn, CARTPOLE, {}), (qmix, TWO_STEP, {}), (dqn, CARTPOLE, {"noisy": True, "dueling": True})],
    ids=["pqn", "qmix", "noisy"],
)
def test_it_runs_in_the_engines_loops_and_exports(
    recipe, env, changes, train, native_turns, monkeypatch, tmp_path
):
    programs, start = [], Executable.__init__
    monkeypatch.setattr(Executable, "__init__", lambda *a: programs.append(a[0]) or start(*a))
    summary = train(recipe, env, compile=True, backend="native", **changes)
    assert summary["compiled"]
    assert {bool(program.whole) for program in programs} == {True}
    assert native_turns[-2:] == [8, 4]  # The last batch's steps, and then its updates.
    assert main(["export", summary["out"], "--out", str(tmp_path / "policy.pt2")]) == 0


def test_each_env_of_pqn_draws_its_own_epsilon_event():
    with pqn.make_collector(pqn.defaults(CARTPOLE, compile=False)) as collector:
        collector.policy[-1].eps = 0.5
        with set_interaction_type("random"):
            rows = collector.policy(collector.env.reset()[:1].expand(2000).clone())
    explored = rows["action"] != rows["action_value"].argmax(-1)
    assert explored.float().mean() == pytest.approx(0.25, abs=0.04)


def test_pqn_normalises_each_hidden_layer_and_takes_categories_as_they_are(train):
    policy = load_policy(train(pqn, "FrozenLake-v1", hidden_sizes=(8, 8))["out"])[0].policy
    [layers] = [each for each in policy.modules() if isinstance(each, torch.nn.Sequential)]
    kinds = [type(layer).__name__ for layer in layers]
    assert kinds == [*["Linear", "LayerNorm", "ReLU"] * 2, "Linear"]
    seen = []
    layers.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    policy(TensorDict(observation=torch.tensor(3)))
    assert seen[0].equal(torch.eye(16)[3])
    assert policy[-1].eps == 0


def squad():
    """Two scouts, which leave after 2 and 3 steps, and a tank of other spaces, which stays for 5.

    Each earns 1 a step, and an illegal action is an error.
    """

    class Squad(pytest.importorskip("pettingzoo").ParallelEnv):
        metadata, possible_agents = {"name": "squad"}, ["scout_0", "scout_1", "tank_0"]

        def observation_space(self, agent):
            return spaces.Discrete(6) if "tank" in agent else spaces.Box(0, 9, (2,))

        def action_space(self, agent):
            return spaces.Discrete(4 if "tank" in agent else 3)

        def look(self):
            seen = {
                a: self.time if "tank" in a else np.full(2, self.time, "f") for a in self.agents
            }
            legal = {a: np.arange(self.action_space(a).n) != self.time % 3 for a in self.agents}
            return seen, {agent: {"action_mask": mask} for agent, mask in legal.items()}

        def reset(self, seed=None, options=None):
            self.agents, self.time = list(self.possible_agents), 0
            return self.look()

        def step(self, actions):
            assert self.time % 3 not in map(int, actions.values())
            self.time += 1
            last = dict(zip(self.possible_agents, (2, 3, 5), strict=True))
            ended = {agent: self.time == last[agent] for agent in self.agents}
            (seen, infos), rewards = self.look(), dict.fromkeys(self.agents, 1.0)
            self.agents = [agent for agent in self.agents if not ended[agent]]
            return seen, rewards, ended, {}, infos

    return Squad


@pytest.mark.parametrize(
    "changes",
    [
        {"mixer": "qmix", "frame_stack": 2},
        {"mixer": "vdn", "n_step": 2},
        {"mixer": "independent", "prioritized": True},
    ],
    ids=str,
)
def test_qmix_takes_unequal_agents_with_masks_that_leave_and_no_state(changes, train):
    summary = train(qmix, kind := squad(), **changes)
    assert summary["eval_return"] == (2 + 3) / 2 + 5
    env, policy = kind(), load_policy(summary["out"])[0]
    observations, infos = env.reset()
    while env.agents:
        observations, *_, infos = env.step(policy.predict(observations, infos))


@pytest.mark.slow
def test_vdn_learns_the_exact_value_of_a_team_that_shrinks(train):
    options = {"mixer": "vdn", "gamma": 0.5, "normalize_rewards": False, "hidden_sizes": (32,)}
    options |= {"frames": 800, "updates_per_frame": 0.5, "lr": 0.01, "tau": 0.2, "batch_size": 32}
    summary = train(qmix, kind := squad(), compile=True, **options)
    start = load_policy(summary["out"])[0](PettingZooEnv(kind()).reset())
    value = sum(start[group, "chosen_action_value"].sum() for group in ("scout", "tank"))
    assert value == pytest.approx(2 + 2 / 2 + 1.5 / 4 + 1 / 8 + 1 / 16, abs=0.1)


def test_agents_that_share_a_network_can_act_apart():
    with qmix.make_collector(qmix.defaults(TWO_STEP)) as collector:
        first, second = collector.policy(collector.env.reset())["agents", "action_value"][0]
    assert not first.allclose(second)


@pytest.mark.parametrize(
    ("recipe", "env", "changes", "message"),
    [
        (pqn, "Pendulum-v1", {}, "pqn needs one discrete action"),
        (pqn, TWO_STEP, {}, "trains one agent"),
        (qmix, CARTPOLE, {}, "needs groups of agents"),
        (qmix, "Navigation-v0", {}, "one discrete action for each agent.*Use mappo"),
        (qmix, TWO_STEP, {"observe": (0,)}, "observe is for recipes of one agent"),
        (qmix, TWO_STEP, {"her": True}, "her is for recipes of one agent"),
        (qmix, TWO_STEP, {"prior_data": "logs"}, "prior_data is for recipes of one agent"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(
    recipe, env, changes, message, train, tmp_path
):
    with pytest.raises(ValueError, match=message):
        train(recipe, env, **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", [dqn, pqn])
@pytest.mark.parametrize("anneal_lr", [True, False])
def test_statistics_stay_while_the_learning_rate_runs_out(recipe, anneal_lr, train, monkeypatch):
    collectors, means = [], {}
    make = recipe.make_collector
    monkeypatch.setattr(
        recipe, "make_collector", lambda c: collectors.append(make(c)) or collectors[0]
    )

    def note(config, learner, remaining):
        state = collectors[0].inference_policy().state_dict()
        (name,) = (name for name, v in state.items() if name.endswith("mean") and v.shape == (4,))
        means[collectors[0].frames] = state[name].clone()

    monkeypatch.setattr(recipe.Config, "schedule_lr", note)
    train(recipe, CARTPOLE, frames=320, anneal_lr=anneal_lr)
    assert not means[208].equal(means[272])
    assert means[272].equal(means[320]) == anneal_lr


@pytest.fixture
def three_seeds(tmp_path_factory):
    def run(recipe, env, **changes):
        outs = [str(tmp_path_factory.mktemp("run")) for _ in range(3)]
        configs = [recipe.defaults(env, seed=s, out=out, **changes) for s, out in enumerate(outs)]
        return [recipe.train(config)["eval_return"] for config in configs]

    return run


@pytest.mark.slow
def test_noisy_layers_solve_cartpole(three_seeds):
    assert mean(three_seeds(dqn, CARTPOLE, noisy=True)) >= 475


@pytest.mark.slow
def test_pqn_solves_cartpole(three_seeds):
    assert mean(three_seeds(pqn, CARTPOLE, backend="native")) >= 475


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "score"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game_under_full_exploration(mixer, score, three_seeds):
    assert three_seeds(qmix, TWO_STEP, mixer=mixer, frames=20_000, eps_end=1.0) == [score] * 3


@pytest.mark.slow
def test_qmix_beats_independent_learners_on_simple_spread(three_seeds):
    mixed, alone = (
        mean(three_seeds(qmix, "mpe2/simple_spread_v4", mixer=mixer))
        for mixer in ("qmix", "independent")
    )
    assert mixed > alone
