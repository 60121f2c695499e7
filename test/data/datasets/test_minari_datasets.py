"""Minari's datasets, written and read by Minari itself."""

import json
import shutil
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.data import audit, dataset_info, from_episodes, load_dataset, save_dataset
from rlkit.specs import Bounded, Categorical

from .four_episodes import (
    assert_same,
    edit,
    episodes,
    transitions,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

streamed = pytest.mark.usefixtures("_streamed")


@pytest.fixture
def minari_dataset(tmp_path, monkeypatch):
    """Makes a dataset with Minari's own writer, under a private root."""
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.delattr(minari.storage.hosting, "download_dataset")

    def make(given, observation_space=None, action_space=None, **options):
        (folder := tmp_path / "lab" / "walk-v0").mkdir(parents=True)
        storage = minari.dataset.minari_storage.MinariStorage.new(
            folder / "data",
            observation_space or spaces.Box(-99, 99, (2,), np.float64),
            action_space or spaces.Box(0, 7.6, (1,)),
            **options,
        )
        storage.update_metadata({"dataset_id": "lab/walk-v0", "minari_version": minari.__version__})
        storage.update_episodes([minari.data_collector.EpisodeBuffer(**each) for each in given])
        return folder

    return make


@streamed
def test_minari_datasets_load_by_id_and_by_path(minari_dataset):
    folder = minari_dataset(episodes())
    for path in ("lab/walk-v0", folder, folder / "data", folder / "data" / "main_data.hdf5"):
        assert_same(load_dataset(path), transitions())
    assert_same(
        from_episodes(pytest.importorskip("minari").load_dataset("lab/walk-v0")), transitions()
    )
    assert [(f.kind, f.rows) for f in audit("lab/walk-v0")] == [("action", [9])]
    with pytest.raises(FileNotFoundError, match="downloads nothing"):
        load_dataset("lab/walk-v1")


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_minari_datasets_in_arrow_formats(minari_dataset, data_format):
    pytest.importorskip("pyarrow")
    folder = minari_dataset(episodes(), data_format=data_format)
    assert_same(load_dataset(folder), transitions())
    (file,) = (folder / "data" / "2").glob("part-*")
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"Episode 2 of .* is truncated or damaged"):
        load_dataset(folder)
    shutil.rmtree(folder / "data" / "1")
    with pytest.raises(ValueError, match=r"Episode 1 of .* is truncated or damaged"):
        load_dataset(folder)


def test_what_minari_cannot_decode_is_not_called_damaged(minari_dataset, monkeypatch):
    folder = minari_dataset(episodes())
    monkeypatch.setattr("minari.dataset.minari_dataset.EpisodeData", lambda **_: int(b""))
    with pytest.raises(ValueError, match=r"Episode 0 of .* cannot be decoded by Minari"):
        load_dataset(folder)


def test_minari_datasets_in_arrow_formats_ask_for_pyarrow(minari_dataset, monkeypatch):
    file = minari_dataset(episodes()) / "data" / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data_format": "arrow"}))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "minari.dataset._storages.arrow_storage", raising=False)
    with pytest.raises(ImportError, match=r"pyarrow is not installed.*pip install"):
        load_dataset(file)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_long_episodes_and_nested_infos_in_arrow_formats(minari_dataset, data_format):
    pytest.importorskip("pyarrow")
    count = np.arange(40_001.0)
    episode = {"observations": count[:, None].repeat(2, 1), "actions": np.ones((40_000, 1), "f")}
    episode |= {"rewards": count[1:], "terminations": count[1:] == 40_000}
    episode |= {"truncations": count[1:] < 0}
    episode["infos"] = {"cost": count, "arm": {"pose": count[:, None, None] * np.ones((2, 3))}}
    data = load_dataset(
        minari_dataset([episode], data_format=data_format), keys={"pose": "infos/arm/pose"}
    )
    for key in (("next", "observation"), ("next", "reward"), ("next", "cost")):
        np.testing.assert_array_equal(data[key][:, 0], count[1:])
    np.testing.assert_array_equal(data["pose"][:, 1, 2], count[:-1])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_old_datasets_do_not_say_how_their_images_are_stored(minari_dataset, data_format, jpeg):
    pytest.importorskip("pyarrow")
    episode = {"observations": np.full((2, 32, 32, 3), 128, np.uint8), "actions": np.float32([[1]])}
    episode |= {"rewards": [1.0], "terminations": [True], "truncations": [False]}
    space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    folder = minari_dataset([episode], space, data_format=data_format, jpeg_encoding=jpeg)
    file = folder / "data" / "metadata.json"
    file.write_text(json.dumps(edit(json.loads(file.read_text()), ["jpeg_encoding"])))
    assert load_dataset(folder)["observation"].equal(torch.full((1, 32, 32, 3), 128).byte())


def test_minari_datasets_tell_their_spaces_and_the_env_to_be_scored_in(minari_dataset):
    folder = minari_dataset(episodes(), env_spec=gymnasium.make("Pendulum-v1", g=3.0).spec)
    info = dataset_info(load_dataset(folder))
    assert info.env == {"env": "Pendulum-v1", "env_kwargs": {"g": 3}, "max_episode_steps": 200}
    assert info.observation_spec["observation"] == Bounded(-99.0, 99.0, (2,))
    file = folder / "data" / "metadata.json"
    other = gymnasium.make("Pendulum-v1", max_episode_steps=50).spec.to_json()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eval_env_spec": other}))
    assert dataset_info(load_dataset(folder)).env == {"env": "Pendulum-v1", "max_episode_steps": 50}


@pytest.mark.usefixtures("minari_dataset")
def test_a_dataset_saved_under_a_namespace_has_it_in_its_id(tmp_path):
    save_dataset(transitions(), tmp_path / "lab" / "arm" / "mine-v0", format="minari")
    minari = pytest.importorskip("minari")
    assert list(minari.list_local_datasets()) == ["lab/arm/mine-v0"]
    assert minari.load_dataset("lab/arm/mine-v0").id == "lab/arm/mine-v0"


@pytest.mark.parametrize("data_format", ["hdf5", "parquet"])
def test_nested_minari_spaces_get_the_keys_and_values_of_an_env(minari_dataset, data_format):
    pytest.importorskip("pyarrow")
    pair = spaces.Tuple([spaces.Discrete(5, start=-2), spaces.Box(0, 9, (1,), np.int32)])
    space = spaces.Dict(
        pair=pair, pixels=spaces.Box(0, 255, (32, 32), np.uint8), goal=spaces.Text(9)
    )
    observations = {
        "pair": (np.array([-2, 0, 2]), np.int32([[4], [5], [6]])),
        "pixels": np.full((3, 32, 32), 128, np.uint8),
        "goal": ["left"] * 3,
    }
    episode = {"observations": observations, "actions": [1, 2], "rewards": [0.0, 1.0]}
    episode |= {"terminations": [False, True], "truncations": [False, False]}
    episode |= {"infos": {"cost": np.array([0.0, 3, 4])}}
    folder = minari_dataset([episode], space, spaces.Discrete(2, start=1), data_format=data_format)
    with pytest.warns(UserWarning, match="'observations/goal' is left out"):
        data = load_dataset(folder, keys={"cost": "infos/cost"})
    assert data["pair", "0"].tolist() == [0, 2]
    assert data["next", "pair", "1"].tolist() == [[5], [6]]
    assert (data["pixels"].dtype, data["pixels"].unique().tolist()) == (torch.uint8, [128])
    assert (data["action"].tolist(), data["next", "cost"].tolist()) == ([0, 1], [[3], [4]])
    assert dataset_info(data).action_spec == Categorical(2, start=1)


def test_damaged_minari_datasets_are_named(minari_dataset):
    given = list(episodes())
    given[2]["rewards"][0] = np.nan
    folder = minari_dataset(given)
    with pytest.raises(ValueError, match=r"Episode 2 of .* has nan in 'rewards'"):
        load_dataset(folder)
    file = folder / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"Episode 0 of .* is truncated or damaged"):
        load_dataset(folder)
    file = folder / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    for text in (file.read_text()[:50], json.dumps(edit(metadata, ["action_space"]))):
        file.write_text(text)
        with pytest.raises(ValueError, match=r"Minari cannot read .*metadata\.json"):
            load_dataset(folder)


@streamed
@pytest.mark.usefixtures("minari_dataset")
def test_minari_reads_what_is_written_for_it(tmp_path):
    data = transitions().set(("next", "cost"), torch.arange(10.0)[:, None])
    save_dataset(data, tmp_path / "mine-v0", format="minari")
    written = pytest.importorskip("minari").load_dataset("mine-v0")
    for episode, expected in zip(written, episodes(), strict=True):
        for name, values in expected.items():
            np.testing.assert_array_equal(getattr(episode, name), values)
    assert_same(load_dataset("mine-v0"), data)
    with pytest.raises(ValueError, match="like cheetah-v0"):
        save_dataset(data, tmp_path / "mine", format="minari")
    data["state_value"] = data["next", "state_value"] = (torch.arange(10) == 4).float()
    with pytest.raises(ValueError, match=r"In episode 1.*keeps only one"):
        save_dataset(data, tmp_path / "mine-v1", format="minari")
    assert [path.name for path in tmp_path.iterdir()] == ["mine-v0"]
