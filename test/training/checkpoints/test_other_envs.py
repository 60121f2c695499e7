"""Loading into another number of envs, and loading a network without its target."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import CatFrames, RewardSum, TransformedEnv, VecNorm, make_env
from rlkit.modules import MLP, QValueActor
from rlkit.objectives import DQNLoss, HardUpdate
from rlkit.recipes.common.registry import find_recipe
from rlkit.specs import Categorical
from rlkit.training import Learner, SavedRun, load, save


def collector(envs, backend, name="Pendulum-v1"):
    norm = VecNorm(["observation", "reward"])
    env = TransformedEnv(make_env(name, envs, backend, seed=0), RewardSum(), norm, CatFrames(2))
    return Collector(env, frames_per_batch=5 * envs)


def statistics(source):
    return source.env.transform[1].statistics().state_dict()


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_other_envs_keep_the_statistics_and_start_episodes_that_are_new(tmp_path, backend):
    old, new, twin, fresh = collector(2, backend), *(collector(3, backend) for _ in range(3))
    next(iter(old))
    save(tmp_path, collector=old, env=old.env)
    load(tmp_path, collector=new), load(tmp_path, collector=twin), load(tmp_path, env=fresh.env)
    torch.testing.assert_close([statistics(new), statistics(fresh)], [statistics(old)] * 2)
    with pytest.warns(UserWarning, match=r"new episodes start.*\(2,\), and these have \(3,\)"):
        batch, again = next(iter(new)), next(iter(twin))
    assert (new.frames, batch["collector", "traj_ids"][:, 0].tolist()) == (25, [2, 3, 4])
    assert batch["observation"].equal(again["observation"])
    assert not batch["observation"].equal(next(iter(fresh))["observation"])
    with pytest.raises(ValueError, match="'collector' does not fit"):
        load(tmp_path, collector=collector(4, backend, "CartPole-v1"))


@pytest.mark.filterwarnings("ignore:.*new episodes start")
def test_n_step_targets_stop_where_the_number_of_envs_changed(tmp_path):
    def parts(envs):
        env = make_env("Pendulum-v1", envs, "native", seed=0)
        buffer = ReplayBuffer(LazyTensorStorage(50), batch_size=500, n_step=3, gamma=0.5, seed=0)
        return {"collector": Collector(env, frames_per_batch=4 * envs), "buffer": buffer}

    def gather(collector, buffer):
        batch = next(iter(collector))
        return buffer.extend(batch), batch["next", "reward"][..., 0]

    old, new, expected = parts(2), parts(3), torch.zeros(20)
    first = gather(**old)
    save(tmp_path, **old), load(tmp_path, **new)
    for slots, rewards in first, gather(**new):
        ahead = torch.nn.functional.pad(rewards, (0, 2))
        expected[slots] = sum(0.5**step * ahead[:, step : step + 4] for step in range(3))
    sample = new["buffer"].sample()
    torch.testing.assert_close(sample["next", "reward"][:, 0], expected[sample["index"]])
    assert new["buffer"][first[0][:, -1]]["next", "truncated"].all()


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("ppo", {"recurrent": "gru", "seq_len": 4}),
        ("dqn", {"n_step": 3, "distribution": "c51", "prioritized": True}),
        pytest.param("impala", {}, marks=pytest.mark.slow),
        pytest.param("sac", {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_a_run_is_resumed_with_another_number_of_envs(tiny, algorithm, changes):
    train, config, rows = find_recipe(algorithm).train, tiny(algorithm, frames=32, **changes), []
    train(config)
    with pytest.warns(UserWarning, match="new episodes start"):
        summary = train(replace(config, resume=True, frames=100, num_envs=6), rows.append)
    assert [row["frames"] for row in rows] == [80, 128]
    assert "stopped_early" not in summary
    assert SavedRun(config.out).starts[-1]["changed"]["num_envs"] == [2, 6]


def test_a_network_refreshes_its_target_unless_that_is_loaded_too(tmp_path):
    def build():
        torch.manual_seed(0)
        loss = DQNLoss(actor := QValueActor(MLP(4, 2), Categorical(2)))
        adam = torch.optim.Adam(loss.parameters(), 0.1)
        return actor, Learner(loss, adam, target_updater=HardUpdate(loss))

    def target(learner):
        return list(learner.loss.target_value_network.parameters())

    same = partial(torch.testing.assert_close, rtol=0, atol=0)
    actor, learner = build()
    learner.step(make_env("CartPole-v1", 2, "native").rollout(4).reshape(-1))
    save(tmp_path, actor=actor, learner=learner)
    alone, together = build(), build()
    load(tmp_path, actor=alone[0])
    same(target(alone[1]), list(actor.parameters()))
    load(tmp_path, learner=together[1]), load(tmp_path, actor=together[0])
    same(target(together[1]), target(learner))
    assert not target(learner)[0].equal(next(actor.parameters()))
