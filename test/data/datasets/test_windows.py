import pytest
import torch
from tensordict import TensorDict

from rlkit.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, Windows, label_episodes
from rlkit.training import load, save


def episodes():
    """Three steps that terminate, two that are truncated, and an unflagged one."""

    def column(*values):
        return torch.tensor(values).unsqueeze(-1)

    after = {
        "observation": column(1.0, 2, 3, 11, 12, 21),
        "reward": column(1.0, 2, 4, 8, 2, 3),
        "cost": column(0.0, 0, 1, 2, 2, 9),
        "done": column(0, 0, 1, 0, 1, 0).bool(),
        "terminated": column(0, 0, 1, 0, 0, 0).bool(),
    }
    return TensorDict(observation=after["observation"] - 1, next=after, batch_size=[6])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 4, 4, 9, 2, 3]),
        ({"termination_reward": -8}, [1, 0, -4, 9, 2, 3]),
        ({"truncation": "extend"}, [3, 4, 4, 12, 4, 6]),
    ],
)
def test_returns_run_to_the_end_of_the_episode(options, expected):
    data = episodes()
    assert label_episodes(data, gamma=0.5, **options)["return_to_go"][:, 0].tolist() == expected
    assert set(data.keys()) == {"observation", "next"}


def test_costs_give_a_sum_and_a_one_hot_class():
    labelled = label_episodes(episodes(), gamma=0.5, cost_limits=[1, 5])
    assert labelled["cost_to_go"][:, 0].tolist() == [0.25, 0.5, 1, 3, 2, 9]
    assert torch.equal(labelled["constraint"], torch.eye(3).bool()[[0, 0, 0, 1, 1, 2]])
    assert "cost_to_go" not in label_episodes(episodes().exclude(("next", "cost")))


@pytest.mark.parametrize("key", ["episode", ("collector", "traj_ids"), "is_init"])
def test_an_unflagged_end_still_parts_episodes(key):
    data = episodes()
    data["next", "done"][:] = False
    starts = torch.tensor([1, 0, 0, 1, 0, 1])
    data[key] = starts.bool().unsqueeze(-1) if key == "is_init" else starts.cumsum(0)
    assert label_episodes(data, gamma=0.5)["return_to_go"][:, 0].tolist() == [3, 4, 4, 9, 2, 3]
    drawn = Windows(data, 2, 100).sample()["observation"].squeeze(-1)
    assert drawn.unique(dim=0).tolist() == [[0, 1], [1, 2], [10, 11]]
    assert not data["next", "done"].any()


def test_windows_read_the_data_in_place_unless_given_a_storage():
    data = episodes()
    data["agents"] = TensorDict(x=torch.arange(12).reshape(6, 2), batch_size=[6, 2])
    in_place = Windows(data, 2, 20, seed=0)
    copied = Windows(data, 2, 20, seed=0, storage=LazyTensorStorage(6))
    batch = in_place.sample()
    assert (batch == copied.sample()).all()
    assert (batch.names, batch["agents"].batch_size) == ([None, "time"], (20, 2, 2))
    data["observation"].fill_(-1)
    assert (in_place.sample()["observation"] == -1).all()
    assert (copied.sample()["observation"] >= 0).all()


@pytest.mark.parametrize("copy", [False, True])
def test_padded_windows_hold_the_last_state_and_history_the_first(tmp_path, copy):
    storage = LazyMemmapStorage(6, scratch_dir=tmp_path) if copy else None
    batch = Windows(episodes(), 2, 200, pad=True, history=2, storage=storage).sample()
    assert batch.batch_size == (200, 2)
    parts = batch["history"][:, 0, :, 0], batch["next", "observation"][..., 0], batch["mask"]
    assert torch.cat(parts, 1).unique(dim=0).tolist() == [
        [0, 0, 1, 2, 1, 1],
        [0, 0, 2, 3, 1, 1],
        [0, 1, 3, 3, 1, 0],
        [10, 10, 11, 12, 1, 1],
        [10, 10, 12, 12, 1, 0],
        [20, 20, 21, 21, 1, 0],
    ]


def test_restored_windows_draw_the_same(tmp_path):
    windows, other = Windows(episodes(), 2, 20), Windows(episodes(), 2, 20)
    windows.sample()
    save(tmp_path / "saved", windows=windows)
    load(tmp_path / "saved", windows=other)
    assert (windows.sample() == other.sample()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: label_episodes(episodes().reshape(2, 3)), "flat"),
        (lambda: label_episodes(episodes()[:0]), "not empty"),
        (lambda: label_episodes(episodes(), truncation="extend", gamma=1), "below 1"),
        (lambda: label_episodes(episodes(), truncation="pad"), "truncation must be"),
        (lambda: label_episodes(episodes(), cost_limits=[2, 1]), "must rise"),
        (lambda: label_episodes(episodes(), cost_key="harm"), '"harm"'),
        (lambda: label_episodes(episodes().set(("next", "reward"), torch.ones(6))), r"\(6, 1\)"),
        (lambda: Windows(episodes(), 2, 1, storage=LazyTensorStorage(5)), "6 rows"),
        (lambda: Windows(episodes().set("mask", torch.ones(6)), 2, 1, pad=True), "overwrite"),
        (
            lambda: Windows(episodes(), 2, 1, storage=ReplayBuffer(LazyTensorStorage(9)).storage),
            "another",
        ),
        (lambda: setattr(Windows(episodes(), 2, 1), "batch_size", 2), "cannot change"),
        (lambda: Windows(episodes(), 4, 1).sample(), "pad=True"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, KeyError, AttributeError), match=message):
        call()
