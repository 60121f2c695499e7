"""The same episodes, kept in the ways that people keep them, load to the same transitions."""

import io
import json
import pickle
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rlkit.data import audit, from_episodes, load_dataset, save_dataset
from rlkit.data.buffers import memory as _memory
from rlkit.data.datasets import rows as _rows
from rlkit.envs import GymEnv

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Four episodes: terminated, timed out, terminated after one step, and unfinished.
NOW = [0, 1, 2, 10, 11, 12, 13, 20, 30, 31]
TERMINATED, TRUNCATED, STARTS = [2, 7], [6, 9], [0, 3, 7, 8]


def marks(rows, count=10):
    return np.isin(np.arange(count), rows)


def wide(values):
    return np.float32(values)[:, None] * np.float32([1, -0.5])


def arrays():
    return {
        "observations": wide(NOW),
        "next_observations": wide(np.add(NOW, 1)),
        "actions": np.float32(NOW)[:, None] / 4,
        "rewards": np.float32(NOW) + 100,
        "terminals": marks(TERMINATED),
        "timeouts": marks([6]),
    }


def transitions(now=NOW, after=None, terminated=TERMINATED, truncated=TRUNCATED, starts=STARTS):
    def flags(rows):
        return marks(rows, len(now))[:, None]

    outcome = {
        "observation": wide(np.add(now, 1) if after is None else after),
        "reward": np.float32(now)[:, None] + 100,
        "terminated": flags(terminated),
        "truncated": flags(truncated),
        "done": flags(terminated + truncated),
    }
    root = {"observation": wide(now), "action": np.float32(now)[:, None] / 4}
    root |= {"is_init": flags(starts), "episode": flags(starts).cumsum() - 1, "next": outcome}
    return TensorDict(root, [len(now)])


def assert_same(data, expected):
    assert data.batch_size == expected.batch_size
    torch.testing.assert_close(data.to_dict(), expected.to_dict(), rtol=0, atol=0)


def edit(given, drop=(), **changes):
    return {name: v for name, v in {**given, **changes}.items() if name not in drop}


def respell(given, **names):
    return {names.get(name, name): values for name, values in given.items()}


@pytest.fixture(params=["npz", "compressed npz", "hdf5"])
def write(request, tmp_path):
    def write(content):
        if request.param != "hdf5":
            save = np.savez if request.param == "npz" else np.savez_compressed
            save(tmp_path / "data.npz", **content)
            return tmp_path / "data.npz"
        with pytest.importorskip("h5py").File(tmp_path / "data.hdf5", "w") as file:
            file.update(content)
        return tmp_path / "data.hdf5"

    return write


@pytest.fixture(params=["in memory", "streamed"])
def _streamed(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(_rows, "CHUNK_BYTES", 50)
        monkeypatch.setattr(_memory, "free_memory", lambda: 200)


streamed = pytest.mark.usefixtures("_streamed")
FLAGS = ("terminals", "timeouts")
VARIANTS = {
    "plain": lambda a: a,
    "float flags": lambda a: edit(a, **{n: a[n].astype(np.float32) for n in FLAGS}),
    "int flags": lambda a: edit(a, **{n: a[n].astype(np.uint8) for n in FLAGS}),
    "columns": lambda a: edit(a, **{n: a[n][:, None] for n in (*FLAGS, "rewards")}),
    "flat actions": lambda a: edit(a, actions=a["actions"][:, 0]),
    "float64": lambda a: {name: values.astype(np.float64) for name, values in a.items()},
    "big-endian": lambda a: {name: values.astype(">f4") for name, values in a.items()},
    "column-major": lambda a: {name: np.asfortranarray(values) for name, values in a.items()},
    "int rewards": lambda a: edit(a, rewards=a["rewards"].astype(int)),
    "flagged tail": lambda a: edit(a, timeouts=marks(TRUNCATED)),
    "both flags": lambda a: edit(a, timeouts=marks([2, 6])),
    "no timeouts": lambda a: edit(a, ["timeouts"]),
    "short names": lambda a: respell(
        a, observations="obs", next_observations="next_obs", actions="acts", rewards="rews"
    ),
    "states": lambda a: respell(a, observations="states", next_observations="next_states"),
    "capitals": lambda a: {name.title(): values for name, values in a.items()},
    "terminations": lambda a: respell(a, terminals="terminations", timeouts="truncations"),
    "dones for terminals": lambda a: respell(a, terminals="dones"),
    "dones and timeouts": lambda a: edit(a, ["terminals"], dones=marks([2, 6, 7])),
    "dones and terminals": lambda a: edit(a, ["timeouts"], dones=marks([2, 6, 7])),
    "all three flags": lambda a: edit(a, dones=marks([2, 6, 7])),
    "two equal spellings": lambda a: edit(a, terminations=a["terminals"].astype(float)),
    "starts": lambda a: edit(a, ["timeouts"], episode_starts=marks(STARTS)),
    "ids": lambda a: edit(a, ["timeouts"], episode_ids=np.array(NOW) // 10 * 7),
    "final observations": lambda a: edit(
        a,
        ["next_observations"],
        observations=wide([0, 1, 2, 3, 10, 11, 12, 13, 14, 20, 21, 30, 31, 32]),
    ),
    "extra entries": lambda a: {
        **a,
        "infos/qpos": np.full((10, 3), np.nan),
        "metadata/algorithm": np.bytes_("SAC"),
        "metadata/iteration": 7,
        "states": np.zeros((3, 9)),
        "source": np.bytes_("lab"),
        "episode": 4,
    },
}


@streamed
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_load_to_the_same_transitions(variant, write):
    assert_same(load_dataset(write(VARIANTS[variant](arrays()))), transitions())


@streamed
def test_without_next_observations_none_is_taken_from_another_episode(write):
    expected = transitions(
        now=[0, 1, 2, 10, 11, 12, 20, 30],
        after=[1, 2, 2, 11, 12, 13, 20, 31],
        terminated=[2, 6],
        truncated=[5, 7],
        starts=[0, 3, 6, 7],
    )
    content = edit(arrays(), ["next_observations"])
    assert_same(load_dataset(write(content)), expected)
    del content["timeouts"]
    assert_same(load_dataset(write(content), max_episode_steps=4), expected)
    with pytest.warns(UserWarning, match="neither timeouts nor next observations") as caught:
        load_dataset(write(content))
    assert caught[0].filename == __file__


def test_a_lone_step_without_a_successor_leaves_no_episode(write):
    content = edit(arrays(), ["next_observations"], terminals=marks([2]), timeouts=marks([6, 7]))
    data = load_dataset(write(content))
    assert data["observation"][:, 0].tolist() == [0, 1, 2, 10, 11, 12, 30]
    assert data["episode"].tolist() == [0, 0, 0, 1, 1, 1, 2]
    with pytest.raises(ValueError, match="no transitions"):
        load_dataset(write(edit(content, terminals=marks([]), timeouts=~marks([]))))


def test_dones_alone_are_not_taken_for_terminations_if_they_look_like_a_time_limit(write):
    content = edit(arrays(), FLAGS, dones=marks([4, 9]), observations=wide(range(10)))
    path = write(edit(content, next_observations=wide(range(1, 11))))
    with pytest.raises(ValueError, match=r"'dones' does not say.*2 end after exactly 5 steps"):
        load_dataset(path)
    cut = load_dataset(path, max_episode_steps=5)["next"]
    assert (cut["truncated"].sum(), cut["terminated"].sum()) == (2, 0)
    ended = load_dataset(path, keys={"terminated": "dones"})["next"]
    assert (ended["truncated"].sum(), ended["terminated"].sum()) == (0, 2)
    with pytest.warns(UserWarning, match="count as terminated"):
        data = load_dataset(write(edit(arrays(), FLAGS, dones=marks(TERMINATED))))
    assert_same(data, transitions())


def test_ends_that_may_be_misread_are_warned_of(write):
    path = write(respell(arrays(), terminals="is_terminal"))
    with pytest.warns(UserWarning, match="is_terminal|without a flag") as caught:
        load_dataset(path)
    assert "keys={'terminated': 'is_terminal'}" in str(caught[0].message)
    assert "the first at row 2 (episode 0)" in str(caught[1].message)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert_same(load_dataset(path, keys={"terminated": "is_terminal"}), transitions())

    content = edit(arrays(), ["timeouts"], terminals=marks([4, 9]), observations=wide(range(10)))
    path = write(edit(content, next_observations=wide(range(1, 11))))
    with pytest.warns(UserWarning, match="'terminals' ends 2 episodes after exactly 5 steps"):
        load_dataset(path)
    assert not load_dataset(path, max_episode_steps=5)["next", "terminated"].any()
    assert load_dataset(path, keys={"terminated": "terminals"})["next", "terminated"].sum() == 2


@streamed
def test_groups_costs_sources_and_chosen_extras_are_kept(write):
    content = edit(arrays(), ["observations", "next_observations", "actions"])
    for prefix, name in (("obs", "observations"), ("next_obs", "next_observations")):
        content[f"{prefix}/arm/angles"] = arrays()[name]
        content[f"{prefix}/pixels"] = np.uint8(arrays()[name][:, :1, None] * np.ones((2, 2)))
    content |= {"costs": np.arange(10), "source": np.array(NOW) // 20, "infos/goal": wide(NOW)}
    data = load_dataset(
        write(content | {"a": np.int32(NOW)[:, None]}), keys={"action": "a", "goal": "infos/goal"}
    )
    expected = transitions()
    for prefix in ((), ("next",)):
        values = expected[*prefix, "arm", "angles"] = expected.pop((*prefix, "observation"))
        expected[*prefix, "pixels"] = values[:, :1, None].expand(10, 2, 2).byte()
    expected["next", "cost"] = torch.arange(10.0)[:, None]
    expected.update({"action": torch.tensor(NOW), "source": torch.tensor(NOW) // 20})
    assert_same(data, expected.set("goal", torch.tensor(wide(NOW))))


def spoil(values, row, value):
    values = values.astype(np.float64)
    values[row] = value
    return values


FAULTS = {
    r"nan in 'rewards' at row 5 \(episode 1\)": lambda a: edit(
        a, rewards=spoil(a["rewards"], 5, np.nan)
    ),
    r"1e\+60 in 'observations' at row 8 \(episode 3\)": lambda a: edit(
        a, observations=spoil(a["observations"], (8, 1), 1e60)
    ),
    r"inf in 'observations' at row 8 \(episode 1\)": lambda a: edit(
        a, ["next_observations"], observations=spoil(wide(range(14)), 8, np.inf)
    ),
    r"0.5 in 'terminals' at row 4": lambda a: edit(a, terminals=spoil(a["terminals"], 4, 0.5)),
    r"nan in 'timeouts' at row 1": lambda a: edit(a, timeouts=spoil(a["timeouts"], 1, np.nan)),
    r"10 rows of 'actions', but 9 of 'rewards'": lambda a: edit(a, rewards=a["rewards"][1:]),
    r"but 0 of 'timeouts'": lambda a: edit(a, timeouts=False),
    r"11 rows of 'observations'.*14 in all": lambda a: edit(
        a, ["next_observations"], observations=wide(range(11))
    ),
    r"'next_observations' of shape \(10, 3\)": lambda a: edit(
        a, next_observations=np.zeros((10, 3))
    ),
    r"'rewards' of shape \(10, 2\)": lambda a: edit(a, rewards=wide(NOW)),
    r"'actions' of dtype \|S1": lambda a: edit(a, actions=np.array([b"a"] * 10)),
    r"both '(obs|observations)' and '(obs|observations)'": lambda a: edit(a, obs=wide(range(10))),
    r"'dones' that disagrees.* at row 4": lambda a: edit(a, dones=marks([2, 4, 6, 7])),
    r"no actions. It holds .*rewards": lambda a: edit(a, ["actions"]),
    r"does not say where its episodes end": lambda a: edit(a, [*FLAGS, "next_observations"]),
    r"has no steps": lambda a: {name: values[:0] for name, values in a.items()},
    r"uses the key 'action'": lambda a: edit(a, ["observations"], **{"obs/action": wide(NOW)}),
}


@streamed
@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_refused_by_key_and_episode(message, write):
    with pytest.raises((ValueError, KeyError), match=message):
        load_dataset(write(FAULTS[message](arrays())))


def test_a_file_cut_anywhere_is_refused_by_name(write):
    path = write(arrays())
    content = path.read_bytes()
    for size in (0, 3, 100, len(content) // 2, len(content) - 30):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=f"{path.name} is truncated or damaged"):
            load_dataset(path)


def test_an_altered_entry_of_an_npz_is_named(tmp_path):
    np.savez(path := tmp_path / "data.npz", **arrays())
    path.write_bytes(path.read_bytes().replace(arrays()["rewards"].tobytes(), bytes(40)))
    with pytest.raises(ValueError, match=r"'rewards' in .* is truncated or damaged"):
        load_dataset(path)


def test_sizes_beyond_the_machine_are_refused_before_anything_is_read(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "vast.hdf5", "w") as file:
        for name, values in arrays().items():
            shape = (10**13, *((1000,) if "obs" in name else ()))
            file.create_dataset(name, shape, values.dtype, chunks=True)
    with pytest.raises(OSError, match=r"40,000,000.0 GB for 'observations'.*scratch_dir"):
        load_dataset(tmp_path / "vast.hdf5")
    np.savez(tmp_path / "vast.npz", **edit(arrays(), ["actions"]))
    header = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(header, layout)
    with zipfile.ZipFile(tmp_path / "vast.npz", "a") as archive:
        archive.writestr("actions.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"'actions' in .* takes 40,000,000,000,000 bytes"):
        load_dataset(tmp_path / "vast.npz")


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    objects = np.array([{"step": step} for step in range(10)])
    np.savez(tmp_path / "infos.npz", **arrays(), infos=objects)
    np.savez(tmp_path / "objects.npz", **edit(arrays(), actions=objects))
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(arrays()))
    torch.save(arrays(), tmp_path / "data.pt")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_same(load_dataset(tmp_path / "infos.npz"), transitions())
    for name in ("objects.npz", "data.pkl", "data.pt"):
        with pytest.raises(ValueError, match=f"{name} holds pickled objects"):
            load_dataset(tmp_path / name)


def test_what_is_no_dataset_is_refused(tmp_path, write):
    (tmp_path / "table.csv").write_text("obs,action\n")
    with pytest.raises(ValueError, match="not in a format that rlkit reads"):
        load_dataset(tmp_path / "table.csv")
    with pytest.raises(ValueError, match=r"has no dataset\.json"):
        load_dataset(tmp_path)
    with pytest.raises(FileNotFoundError, match="no dataset at"):
        load_dataset(tmp_path / "absent.npz")
    with pytest.raises(KeyError, match="Did you mean actions"):
        load_dataset(write(arrays()), keys={"action": "actons"})
    with pytest.raises(TypeError, match="maps roles to names"):
        load_dataset(write(arrays()), keys=["actions"])
    assert_same(load_dataset(write(arrays()).rename(tmp_path / "no suffix")), transitions())


def episodes():
    for start, stop in zip(STARTS, [*STARTS[1:], 10], strict=True):
        yield {
            "observations": wide([*NOW[start:stop], NOW[stop - 1] + 1]).astype(np.float64),
            "actions": arrays()["actions"][start:stop],
            "rewards": arrays()["rewards"][start:stop].astype(np.float64),
            "terminations": marks(TERMINATED)[start:stop],
            "truncations": marks(TRUNCATED)[start:stop],
        }


EPISODES = {
    "arrays": lambda e: e,
    "lists": lambda e: {name: values.tolist() for name, values in e.items()},
    "tuples of tensors": lambda e: {name: torch.tensor(v).unbind() for name, v in e.items()},
    "one flag": lambda e: edit(e, ["terminations", "truncations"], terminal=e["terminations"][-1]),
    "pairs": lambda e: edit(e, observations=e["observations"][:-1], obs2=e["observations"][1:]),
    "infos": lambda e: edit(e, infos=[{"a": object()}, {}, None], seed=None, source="lab"),
}


@streamed
@pytest.mark.parametrize("variant", EPISODES)
def test_episodes_in_any_form_give_the_same_transitions(variant):
    assert_same(from_episodes(map(EPISODES[variant], episodes())), transitions())


def test_an_episode_without_flags_is_truncated_and_owns_its_memory():
    observations = np.arange(4, dtype=np.float32)
    data = from_episodes([{"obs": observations, "acts": [0, 1, 0], "rews": [1] * 3, "source": 4}])
    observations[:] = 9
    pairs = torch.cat([data["observation"], data["next", "observation"]], 1)
    assert pairs.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert data["next", "truncated"][:, 0].tolist() == [False, False, True]
    assert not data["next", "terminated"].any()
    assert (data["action"].tolist(), data["source"].tolist()) == ([0, 1, 0], [4, 4, 4])


def test_a_time_limit_that_episodes_call_terminal_can_be_corrected():
    data = from_episodes(
        [edit(e, ["terminations", "truncations"], terminal=True) for e in episodes()],
        max_episode_steps=4,
    )
    assert data["next", "truncated"][:, 0].nonzero().tolist() == [[6]]


def test_rollouts_and_lists_of_dicts_are_episodes():
    rollout = GymEnv("CartPole-v1").rollout(100)
    assert_same(from_episodes([rollout]).exclude("episode"), rollout)
    steps = [{"x": [step, 0.0], "held": step % 2} for step in range(3)]
    data = from_episodes([{"obs": steps, "actions": [0, 1], "rewards": [0, 0]}])
    assert data["next", "x"].tolist() == [[1, 0], [2, 0]]
    assert data["held"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("Episode 1 has nan in 'rewards' at row 2", {"rewards": [0, 0, np.nan, 0]}),
        ("Episode 1 has 4 rows of 'actions', but 3 of 'rewards'", {"rewards": [0] * 3}),
        ("Episode 1 has 6 rows of 'observations'", {"observations": wide(range(6))}),
        ("Episode 1 has 4 steps, but .* at row 1", {"terminations": marks([1], 4)}),
        ('Episode 1 has "action" of shape', {"actions": wide(range(4))}),
        ("Episode 1 has 'actions' whose steps differ", {"actions": [[0], [0], [0], [0, 1]]}),
        ('Episode 1 differs .* "cost"', {"costs": [0] * 4}),
    ],
)
def test_a_faulty_episode_is_named(message, change):
    given = list(episodes())
    given[1] |= change
    with pytest.raises(ValueError, match=message):
        from_episodes(given)


def test_what_is_not_episodes_is_refused():
    with pytest.raises(TypeError, match=r"as \[episode\]"):
        from_episodes(next(episodes()))
    with pytest.raises(TypeError, match="Episode 0 is a tuple"):
        from_episodes([([0, 1], [0], [0])])
    with pytest.raises(ValueError, match="no transitions"):
        from_episodes([])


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


def test_nested_minari_spaces_get_the_keys_and_values_of_an_env(minari_dataset):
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
    folder = minari_dataset([episode], space, spaces.Discrete(2, start=1))
    with pytest.warns(UserWarning, match="'observations/goal' is left out"):
        data = load_dataset(folder, keys={"cost": "infos/cost"})
    assert data["pair", "0"].tolist() == [0, 2]
    assert data["next", "pair", "1"].tolist() == [[5], [6]]
    assert (data["pixels"].dtype, data["pixels"].unique().tolist()) == (torch.uint8, [128])
    assert (data["action"].tolist(), data["next", "cost"].tolist()) == ([0, 1], [[3], [4]])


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
    data["observation"][4] = 0
    with pytest.raises(ValueError, match=r"In episode 1.*keeps only one"):
        save_dataset(data, tmp_path / "mine-v1", format="minari")
    assert [path.name for path in tmp_path.iterdir()] == ["mine-v0"]
