import copy
import json
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.data import audit, from_episodes, load_dataset, save_dataset
from rlkit.data.datasets.info import (
    DatasetInfo,
    TableColumn,
    dataset_info,
    episode_returns,
    fingerprint,
)
from rlkit.specs import Bounded, Categorical, Composite

INFO = DatasetInfo(
    observation_columns=(TableColumn("level", ("observation",), 0),),
    action_columns=(TableColumn("valve", ("action",), None, ("open", "shut")),),
    observation_spec=Composite({"observation": Bounded(0.0, float("inf"), (1,))}),
    action_spec=Categorical(2, start=-1),
    env={"env": "Tank-v0", "env_kwargs": {"size": 2}},
    indices=False,
)


def _cut_episodes():
    """Two episodes of three logged rows, which pay 1, 2, 4 and 10, 20, 40."""
    return from_episodes(
        {"obs": [s, s + 1, s + 2], "act": [0, 1, 0], "rew": [s, 2 * s, 4 * s], "truncated": True}
        for s in (1.0, 10.0)
    )


@pytest.fixture
def described(tmp_path):
    save_dataset(_cut_episodes(), tmp_path / "described", info=INFO)
    return load_dataset(tmp_path / "described")


@pytest.mark.usefixtures("_streamed")
def test_the_reward_of_a_row_without_a_transition_counts_in_the_return(write):
    rewards = np.arange(1.0, 10)
    ends = {"terminals": rewards == 5, "timeouts": np.isin(rewards, (3, 9))}
    data = load_dataset(write({"obs": rewards, "act": rewards, "rew": rewards, **ends}))
    assert data["next", "reward"].flatten().tolist() == [1, 2, 4, 5, 6, 7, 8]
    assert episode_returns(data).tolist() == [6, 9, 30]
    assert episode_returns(data, 0.5).tolist() == [2.75, 6.5, 12.625]


@pytest.mark.parametrize(
    ("change", "returns"),
    [
        (lambda data: data, [7, 70]),
        (lambda data: data[2:], [70]),
        (lambda data: data[data["episode"] == 0], [7]),
        (lambda data: data.clone().copy().to("cpu").exclude("is_init"), [7, 70]),
        (lambda data: pickle.loads(pickle.dumps(copy.deepcopy(data))), [7, 70]),
        (lambda data: torch.cat([data[2:], data]), [70, 7, 70]),
        (lambda data: iter([data[2:], data]), [70, 7, 70]),
    ],
)
def test_the_description_lasts_through_indexing_joining_and_saving(
    described, tmp_path, change, returns
):
    save_dataset(change(described), tmp_path / "again")
    again = load_dataset(tmp_path / "again")
    assert dataset_info(again) == INFO
    assert episode_returns(again).tolist() == returns
    assert set(again.keys(True, True)) == set(_cut_episodes().keys(True, True))


def test_the_formats_of_torch_and_tensordict_take_a_described_dataset(described, tmp_path):
    torch.save(described, tmp_path / "data.pt")
    assert dataset_info(torch.load(tmp_path / "data.pt")) == INFO
    described.memmap(tmp_path / "mapped")
    described.consolidate(tmp_path / "joined")
    assert (TensorDict.load_memmap(tmp_path / "mapped") == described).all()
    assert (TensorDict.from_consolidated(tmp_path / "joined") == described).all()
    assert dataset_info(described) == INFO


def test_joined_datasets_keep_only_what_holds_for_all(described):
    for parts in ([described, _cut_episodes()], [_cut_episodes().to_tensordict(), described]):
        info = dataset_info(torch.cat(parts))
        assert (info.action_spec, info.env) == (None, {})
        assert info.action_columns == INFO.action_columns


def test_foreign_files_hold_the_envs_own_values_also_once_saved(write, tmp_path):
    file = write({"obs": np.arange(4.0), "act": [-1, 0, 1], "rew": np.ones(3)})
    save_dataset(load_dataset(file, episode_end="terminated"), tmp_path / "saved")
    assert not dataset_info(load_dataset(tmp_path / "saved")).indices
    assert dataset_info(_cut_episodes()).indices
    assert audit(tmp_path / "saved", action_spec=Categorical(3, start=-1)) == []
    (finding,) = audit(file, action_spec=Categorical(3, start=0))
    assert (finding.kind, finding.rows) == ("action", [0])


def test_a_collected_dataset_names_its_env(tmp_path):
    notes = {"env": "Pendulum-v1", "env_kwargs": {"g": 3}, "seed": 0, "sources": []}
    save_dataset(_cut_episodes(), tmp_path / "data", metadata=notes)
    assert "info" not in json.loads((tmp_path / "data/dataset.json").read_text())
    env = dataset_info(load_dataset(tmp_path / "data")).env
    assert env == {"env": "Pendulum-v1", "env_kwargs": {"g": 3}}


def test_the_fingerprint_follows_the_content_and_not_the_file(tmp_path):
    data = _cut_episodes()
    save_dataset(data, tmp_path / "data")
    again = load_dataset(tmp_path / "data")
    assert fingerprint(again) == fingerprint(data)
    again["action"][3] = 0
    assert fingerprint(again) != fingerprint(data)
