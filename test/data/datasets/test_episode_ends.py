"""No reward is lost and no episodes are joined in silence, whichever library wrote the file."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.collectors import Collector
from rlkit.data import (
    LazyTensorStorage,
    ReplayBuffer,
    Windows,
    audit,
    episode_returns,
    from_episodes,
    label_episodes,
    load_dataset,
    save_dataset,
)
from rlkit.envs import make_env
from rlkit.testing import CountingEnv

from .four_episodes import (
    NOW,
    STARTS,
    TERMINATED,
    TRUNCATED,
    arrays,
    assert_same,
    edit,
    marks,
    transitions,
    wide,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
streamed = pytest.mark.usefixtures("_streamed")
ENDS = sorted(TERMINATED + TRUNCATED)


def lengths(data):
    return data["episode"].unique_consecutive(return_counts=True)[1].tolist()


@pytest.mark.parametrize(
    "sign", [{"episode_id": np.array(NOW) // 10}, {"episode_starts": marks(STARTS)}, {}]
)
def test_ends_without_a_flag_need_their_cause(write, sign):
    path = write(edit(arrays(), ["terminals", "timeouts"], **sign))
    with pytest.raises(ValueError, match=r"no flag explains the end at row 2.*episode_end="):
        load_dataset(path)
    assert_same(
        load_dataset(path, episode_end="terminated"), transitions(terminated=ENDS, truncated=[])
    )
    assert_same(
        load_dataset(path, episode_end="truncated"), transitions(terminated=[], truncated=ENDS)
    )
    limited = load_dataset(path, episode_end="terminated", max_episode_steps=4)
    assert_same(limited, transitions(terminated=[2, 7, 9], truncated=[6]))
    with pytest.raises(ValueError, match="episode_end must be"):
        load_dataset(path, episode_end="done")


def test_the_reward_of_a_last_row_without_a_successor_is_kept_if_it_terminates(write):
    content = {"obs": wide(NOW), "acts": np.zeros(10), "rews": marks(ENDS) * 7.0}
    data = load_dataset(write(content | {"episode": np.array(NOW) // 10}), episode_end="terminated")
    assert (lengths(data), data["next", "reward"].sum()) == ([3, 4, 1, 2], 28)
    episode = {name: values[:3] for name, values in content.items()}
    with pytest.raises(ValueError, match=r"Episode 0 does not say.*episode_end="):
        from_episodes([episode])
    assert from_episodes([episode], episode_end="terminated")["next", "reward"].sum() == 7
    with pytest.raises(ValueError, match=r"would have a reward.*episode_end='terminated'"):
        from_episodes([episode], episode_end="truncated")
    assert len(from_episodes([episode], episode_end="truncated", check=False)) == 2


@streamed
def test_a_jump_ends_an_episode_whatever_the_flags_and_ids_say(write):
    for changes in ({"timeouts": marks([])}, {"timeouts": marks([]), "episode": np.zeros(10)}):
        assert_same(load_dataset(write(edit(arrays(), **changes))), transitions())
    assert [(f.kind, f.rows) for f in audit(write(edit(arrays(), **changes)))] == [
        ("continuity", [6])
    ]


@streamed
@pytest.mark.parametrize("stored", [np.float16, lambda values: values.round(4)])
def test_rounding_cuts_nothing(write, stored):
    walks = np.random.default_rng(0).normal(size=(2, 31, 3)).cumsum(1)
    now, after = walks[:, :-1].reshape(60, 3), walks[:, 1:].reshape(60, 3)
    content = {"obs": now, "next_obs": stored(after), "acts": np.zeros(60), "rews": np.ones(60)}
    data = load_dataset(write(content), episode_end="truncated")
    assert lengths(data) == [30, 30]
    np.testing.assert_allclose(data["next", "observation"], after, rtol=1e-3, atol=1e-4)
    assert label_episodes(data, gamma=1)["return_to_go"][[0, 30], 0].tolist() == [30, 30]


def test_a_step_whose_outcome_is_unknown_is_no_standstill(write):
    data = load_dataset(write(edit(arrays(), ["next_observations"])))
    for pad in (False, True):
        drawn = Windows(data, 2, 200, pad=pad).sample()
        assert ((drawn["next", "observation"] - drawn["observation"])[..., 0] == 1).all()
    assert drawn["observation"][..., 0].unique().tolist() == [0, 1, 10, 11, 12, 30]


def test_joined_datasets_keep_their_episodes_apart(tmp_path):
    save_dataset(torch.cat([transitions()[3:7], transitions()[3:], transitions()[:3]]), tmp_path)
    assert load_dataset(tmp_path)["episode"].tolist() == [1] * 4 + [2] * 4 + [3, 4, 4, 0, 0, 0]


@pytest.fixture(scope="module")
def turns():
    """Batches of two collectors in turn. Their ids collide, and no flag or start parts them."""
    envs = [make_env("Pendulum-v1", 2, "gymnasium", seed=seed) for seed in (0, 5)]
    streams = [Collector(env, frames_per_batch=8, total_frames=32) for env in envs]
    return [batch for pair in zip(*streams, strict=True) for batch in pair][2:]


@pytest.mark.parametrize("kind", ["batches", "joined", "buffer", "n-step buffer"])
def test_saved_episodes_never_run_from_one_collector_into_another(turns, tmp_path, kind):
    source = torch.cat(turns, 1) if kind == "joined" else turns
    if "buffer" in kind:
        source = ReplayBuffer(LazyTensorStorage(99), gamma=0.9 if "n-step" in kind else None)
        for batch in turns:
            source.extend(batch)
    save_dataset(source, tmp_path)
    assert lengths(load_dataset(tmp_path)) == ([12] * 4 if "n-step" in kind else [4] * 12)
    assert audit(tmp_path) == []


def test_returns_and_windows_never_run_from_one_collector_into_another(turns):
    data = torch.cat([batch[0] for batch in turns])
    returns = label_episodes(data, gamma=1)["return_to_go"][::4]
    torch.testing.assert_close(returns, data["next", "reward"].view(6, 4, 1).sum(1))
    assert Windows(data, 4, 99).sample()["index"][:, 0].unique().tolist() == [*range(0, 24, 4)]


@pytest.mark.parametrize("sign", ["is_init", "episode"])
def test_episodes_whose_root_observations_were_changed_are_saved_whole(tmp_path, sign):
    ends = torch.arange(60)[:, None] % 20 == 19
    after = {"observation": torch.randn(60, 2), "reward": torch.ones(60, 1), "terminated": ends}
    signs = {"is_init": ends.roll(1), "episode": torch.arange(60) // 20}
    steps = {"observation": torch.randn(60, 2), "action": torch.zeros(60, 1), "next": after}
    save_dataset(TensorDict(steps | {sign: signs[sign]}, [60]), tmp_path / "data")
    assert load_dataset(tmp_path / "data")["next", "done"].equal(ends)


def test_shuffled_rows_are_saved_as_single_steps_and_give_no_returns(tmp_path):
    data = CountingEnv(4).rollout(200, break_when_any_done=False).exclude("is_init")
    data = data[torch.randperm(200)]
    save_dataset(data, tmp_path)
    assert lengths(load_dataset(tmp_path)) == [1] * 200
    for use in (label_episodes, lambda data: Windows(data, 2, 1)):
        with pytest.raises(ValueError, match="not in the order of time"):
            use(data)


def hdf5(path, content, **attributes):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(content)
        file.attrs.update(attributes)
    return path


@pytest.mark.usefixtures("_streamed")
@pytest.mark.parametrize("with_next", [False, True])
def test_terminals_on_each_step_at_a_goal_do_not_split_a_trajectory(write, with_next):
    step = np.arange(40) % 20
    place, at_goal = np.arange(40.0) + 100 * (np.arange(40) // 20), (step >= 4) & (step != 12)
    content = {"obs": place, "actions": np.ones(40), "rewards": at_goal, "terminals": at_goal}
    file = write(
        content | {"timeouts": step == 19} | ({"next_obs": place + 1} if with_next else {})
    )
    with pytest.raises(ValueError, match=r"each step at a goal.*episode_end="):
        load_dataset(file)
    reached = load_dataset(file, episode_end="terminated")
    assert reached["observation"].flatten().tolist() == [*range(5), *range(120, 125)]
    assert reached["next", "terminated"].flatten().tolist() == ([False] * 4 + [True]) * 2
    whole = load_dataset(file, episode_end="truncated")
    assert episode_returns(whole).tolist() == [15, 15]
    assert not whole["next", "terminated"].any()
    assert load_dataset(file, keys={"terminated": "terminals"})["next", "terminated"].sum() == 30


def test_imitation_files_are_split_by_their_indices(tmp_path):
    seen = wide([0, 1, 2, 3, 10, 11, 12, 13, 14, 20, 21, 30, 31, 32])
    content = {"obs": seen, "acts": arrays()["actions"], "rews": arrays()["rewards"]}
    content |= {"infos": np.array([{}] * 10), "terminal": [True, False, True, False]}
    np.savez(tmp_path / "good.npz", **content, indices=STARTS[1:])
    assert_same(load_dataset(tmp_path / "good.npz"), transitions())
    np.savez(tmp_path / "bad.npz", **content, indices=STARTS)
    with pytest.raises(ValueError, match="do not split its 10 steps"):
        load_dataset(tmp_path / "bad.npz")


def test_imitation_flags_a_time_limit_as_terminal_too(tmp_path):
    content = {"obs": np.arange(9.0), "acts": np.ones(6), "rews": np.ones(6)}
    np.savez(file := tmp_path / "expert.npz", **content, terminal=[True] * 3, indices=[2, 4])
    with pytest.raises(ValueError, match="3 end after exactly 2 steps"):
        load_dataset(file)
    data = load_dataset(file, max_episode_steps=2)
    assert data["next", "truncated"].flatten().tolist() == [False, True] * 3


def test_d3rlpy_files_of_both_versions_load_like_d4rl(tmp_path):
    plain = edit(arrays(), ["next_observations"])
    expected = load_dataset(hdf5(tmp_path / "d4rl.h5", plain))
    first = edit(plain, ["timeouts"], episode_terminals=np.float32(marks(ENDS)))
    second = {"num_episodes": 4, "version": "2.1"}
    for number, (start, end) in enumerate(zip(STARTS, ENDS, strict=True)):
        second[f"terminated_{number}"] = end in TERMINATED
        for name in ("observations", "actions", "rewards"):
            second[f"{name}_{number}"] = plain[name][start : end + 1]
    for content in (first, second):
        assert_same(load_dataset(hdf5(tmp_path / "d3rlpy.h5", content)), expected)
    for number in range(4):
        seen = second.pop(f"observations_{number}")
        second |= {f"observations_{number}_{part}": seen[:, part] for part in (0, 1)}
    pairs = load_dataset(hdf5(tmp_path / "d3rlpy.h5", second))
    assert pairs["next", "observation", "1"].equal(expected["next", "observation"][:, 1:])


@streamed
@pytest.mark.parametrize(("capacity", "cursor"), [(25, 10), (10, 4)])
def test_a_tianshou_buffer_gives_its_filled_rows_oldest_first(tmp_path, capacity, cursor):
    names = ["obs", "obs_next", "act", "rew", "terminated", "truncated"]
    content = {}
    for name, values in zip(names, arrays().values(), strict=True):
        content[f"_meta/{name}"] = ring = np.zeros((capacity, *values.shape[1:]), values.dtype)
        ring[np.arange(cursor - 10, cursor)] = values
    for name in ("_index", "_insertion_idx"):
        path = hdf5(tmp_path / "buffer.h5", content, maxsize=capacity, _size=10, **{name: cursor})
        assert_same(load_dataset(path), transitions())
    assert_same(load_dataset(path, keys={"action": "_meta/act"}), transitions())
    with pytest.raises(ValueError, match="several envs"):
        load_dataset(hdf5(path, content, maxsize=capacity, buffer_num=2))
    envs = {
        name: np.concatenate([ring, 0 * ring, ring]).astype(ring.dtype)
        for name, ring in content.items()
    }
    envs |= {"_offset": capacity * np.arange(3), "_lengths": [10, 0, 10]}
    envs["last_index"] = envs["_offset"] + cursor - 1
    data = load_dataset(hdf5(path, envs, maxsize=3 * capacity, buffer_num=3, _size=0))
    assert_same(data.exclude("episode"), torch.cat([transitions()] * 2).exclude("episode"))
