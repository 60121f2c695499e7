"""`info`, rewards, flags and observations as people write them."""

import csv
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.collectors import evaluate
from rlkit.envs import GymEnv
from rlkit.specs import Unbounded
from rlkit.testing import CountingGymEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
Async = partial(AsyncVectorEnv, context="fork")


class Tank(gymnasium.Env):
    """Step t observes t and earns t. The third ends the episode."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, observe=None, reward=float, ended=bool, cut=False, info=None):
        self.observation_space = space or spaces.Box(0, 9, (1,))
        self.observe = observe or (lambda t: np.float32([t]))
        self.reward, self.ended, self.cut, self.info = reward, ended, cut, info or (lambda t: {})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(0), self.info(0)

    def step(self, action):
        self.t = t = self.t + 1
        return self.observe(t), self.reward(t), self.ended(t == 3), self.cut, self.info(t)


def reusing():
    array = np.zeros(1, np.float32)
    return Tank(observe=lambda t: np.add(0, t, out=array))


@pytest.mark.parametrize(
    "make",
    [
        partial(Tank, ended=lambda end: np.array([end]), cut=np.array([False])),
        partial(Tank, ended=np.int8, cut=None),
        partial(Tank, observe=float, reward=int),
        partial(Tank, observe=lambda t: [[t]], reward=lambda t: np.array([t])),
        partial(Tank, observe=lambda t: np.array([t], object), reward=np.float32),
        partial(Tank, spaces.Discrete(5), lambda t: np.array([t]), torch.tensor),
        partial(Tank, observe=lambda t: torch.tensor([t + 0.0], requires_grad=True)),
        reusing,
        *(lambda m=mode: SyncVectorEnv([reusing], autoreset_mode=m) for mode in AutoresetMode),
    ],
)
def test_sloppy_types_give_the_same_steps(make):
    after = GymEnv(make()).rollout(5)["next"]
    columns = [after[key].flatten().tolist() for key in ("observation", "reward", "terminated")]
    assert columns == [[1, 2, 3], [1, 2, 3], [False, False, True]]


def trades(t):
    """A total that starts as an int, entries of the last step, and what is no number."""
    last = {"is_success": np.True_, "profit": 2.5} if t == 3 else {}
    return {"drawdown": 0.25 * (t - 1) if t > 1 else 0, "name": "a", "book": object(), **last}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["drawdown"], [0, 0.25, 0.5]),
        (["is_success"], [False, False, True]),
        (["profit"], [0, 0, 2.5]),
        ({"profit": Unbounded(1)}, [0, 0, 2.5]),
    ],
)
def test_an_entry_may_start_as_an_int_or_come_only_at_the_end(keys, expected):
    after = GymEnv(Tank(info=trades), info_keys=keys).rollout(5)["next"]
    assert after[next(iter(keys))].flatten().tolist() == expected


def test_an_entry_that_never_comes_is_named():
    with pytest.warns(UserWarning, match=r"No step of an episode of Tank had \['speed'\]"):
        GymEnv(Tank(info=trades), info_keys=["speed"]).rollout(5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(),
        lambda make: Async([make] * 2),
        lambda make: Async([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    ],
)
def test_an_evaluation_reports_metrics_and_successes(wrap):
    names = ["drawdown", "profit", "is_success", "absent"]
    with GymEnv(wrap(partial(Tank, info=trades)), info_metrics=names) as env:
        result = evaluate(env, episodes=3)
    assert result["success"].tolist() == [True] * 3
    found = {name: values[-1].item() for name, values in result["info"].items()}
    assert np.isnan([found.pop("absent"), found.pop("absent_last")]).all()
    assert found == {"drawdown": 0.25, "drawdown_last": 0.5, "profit": 2.5, "profit_last": 2.5}


class EveryOther(Tank):
    """It mentions success only when there is one."""

    episodes = 0

    def step(self, action):
        *outcome, _ = super().step(action)
        self.episodes += outcome[2]
        return *outcome, {"is_success": True} if outcome[2] and self.episodes % 2 else {}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_run_has_a_success_rate_unasked_and_logs_what_it_is_asked_to(algorithm, train):
    assert train(algorithm, EveryOther, eval_episodes=40)["eval_success"] == 0.5
    assert "eval_success" not in train(algorithm, Tank)
    summary = train(algorithm, partial(Tank, info=trades), info_metrics=("profit", "is_success"))
    *_, row = csv.DictReader(Path(summary["out"], "metrics.csv").read_text().splitlines())
    assert (row["info_profit"], row["train_success"]) == ("2.5", "1.0")
    assert summary["eval_info_profit"] == 2.5


def test_text_cannot_be_logged(train):
    with pytest.raises(TypeError, match=r"info\['name'\] of Tank is 'a', but only numbers"):
        train("ppo", partial(Tank, info=trades), info_metrics=("name",))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("kind", [SyncVectorEnv, Async])
def test_an_int_cost_in_one_member_does_not_round_the_others(kind, mode):
    members = [partial(Tank, info=lambda t, cost=cost: {"cost": cost}) for cost in (0, 0.5)]
    with GymEnv(kind(members, autoreset_mode=mode), cost=True) as env:
        assert env.rollout(3)["next", "cost"].flatten().tolist() == [0] * 3 + [0.5] * 3


def test_an_array_that_would_lose_the_final_observation_is_refused():
    vector = Async([reusing], autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(ValueError, match="reuses the array"):
        GymEnv(vector)
    vector.close()


def test_a_wrapped_vector_env_may_have_got_its_factories_from_a_generator():
    def wrapped(make):
        members = (make for _ in range(2))
        vector = SyncVectorEnv(members, autoreset_mode=AutoresetMode.SAME_STEP)
        return GymEnv(wrappers.vector.RecordEpisodeStatistics(vector))

    data = wrapped(partial(CountingGymEnv, 3)).rollout(4, break_when_any_done=False)
    assert data["next", "done"][..., 0].tolist() == [[False, False, True, False]] * 2
    with pytest.raises(ValueError, match="reuses the array"):
        wrapped(reusing)


def test_vector_wrappers_keep_the_sums_of_the_members_that_go_on():
    lengths = 2, 7
    members = [partial(CountingGymEnv, length) for length in lengths]
    recorded = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(members))
    scaled = wrappers.vector.NormalizeReward(recorded, gamma=1.0)
    GymEnv(scaled).rollout(13, break_when_any_done=False)
    assert sorted(recorded.length_queue) == [2] * 6 + [7]
    assert scaled.accumulated_reward.tolist() == [1, 6]


class Counters(gymnasium.vector.VectorEnv):
    """It resets within `step`, and declares no mode."""

    num_envs, single_observation_space = 2, spaces.Box(0, 9, (1,))
    single_action_space = spaces.Box(-1, 1, (1,))
    observation_space = batch_space(single_observation_space, 2)
    action_space = batch_space(single_action_space, 2)

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.x = np.zeros((2, 1), "f")
        return self.x.copy(), {}

    def step(self, action):
        self.x += 1
        ended, info = self.x[:, 0] >= [2, 3], {self.key: self.x.copy()}
        self.x[ended] = 0
        return self.x.copy(), np.ones(2), np.zeros(2, bool), ended, info


def test_a_vector_env_that_resets_itself_gives_its_final_observations_or_is_refused():
    after = GymEnv(Counters("final_observation")).rollout(6, break_when_any_done=False)["next"]
    assert after["observation"][..., 0].tolist() == [[1, 2] * 3, [1, 2, 3] * 2]
    with pytest.raises(ValueError, match="last observation may be lost"):
        GymEnv(Counters("other")).rollout(6, break_when_any_done=False)
