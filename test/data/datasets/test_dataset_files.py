"""The same episodes, kept in the ways that people keep them, load to the same transitions."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch

from rlkit.data import audit, load_dataset

from .four_episodes import (
    NOW,
    STARTS,
    TERMINATED,
    TRUNCATED,
    arrays,
    assert_same,
    edit,
    marks,
    respell,
    transitions,
    wide,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("write", "_streamed"), [("npz", "streamed"), ("hdf5", "in memory")], indirect=True
)
@streamed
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
    with pytest.raises(ValueError, match="neither timeouts nor next observations"):
        load_dataset(write(content))
    assert load_dataset(write(content), episode_end="terminated")[
        "episode"
    ].bincount().tolist() == [3, 5, 1]


def test_a_lone_step_without_a_successor_leaves_no_episode(write):
    content = edit(arrays(), ["next_observations"], terminals=marks([2]), timeouts=marks([6, 7]))
    data = load_dataset(write(content))
    assert data["observation"][:, 0].tolist() == [0, 1, 2, 10, 11, 12, 30]
    assert data["episode"].tolist() == [0, 0, 0, 1, 1, 1, 2]
    with pytest.raises(ValueError, match="no transitions"):
        load_dataset(write(edit(content, terminals=marks([]), timeouts=~marks([]))))


def test_dones_alone_are_not_taken_for_terminations(write):
    content = edit(arrays(), FLAGS, dones=marks([4, 9]), observations=wide(range(10)))
    path = write(edit(content, next_observations=wide(range(1, 11))))
    with pytest.raises(ValueError, match=r"'dones' does not say.*2 end after exactly 5 steps"):
        load_dataset(path)
    cut = load_dataset(path, max_episode_steps=5)["next"]
    assert (cut["truncated"].sum(), cut["terminated"].sum()) == (2, 0)
    ended = load_dataset(path, keys={"terminated": "dones"})["next"]
    assert (ended["truncated"].sum(), ended["terminated"].sum()) == (0, 2)
    path = write(edit(arrays(), FLAGS, dones=marks(TERMINATED)))
    with pytest.raises(ValueError, match=r"'dones' does not say.*episode_end="):
        load_dataset(path, check=False)
    assert_same(load_dataset(path, episode_end="terminated"), transitions())
    all_cut = transitions(terminated=[], truncated=TERMINATED + TRUNCATED)
    assert_same(load_dataset(path, episode_end="truncated"), all_cut)
    assert audit(path) == []


def test_ends_that_may_be_misread_are_refused(write):
    path = write(respell(arrays(), terminals="is_terminal"))
    with pytest.raises(ValueError, match=r"keys=\{'terminated': 'is_terminal'\}"):
        load_dataset(path)
    assert_same(load_dataset(path, keys={"terminated": "is_terminal"}), transitions())

    content = edit(arrays(), ["timeouts"], terminals=marks([4, 9]), observations=wide(range(10)))
    path = write(edit(content, next_observations=wide(range(1, 11))))
    with pytest.raises(ValueError, match=r"'terminals' does not say.*2 end after exactly 5 steps"):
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


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize(
    ("write", "_streamed"), [("npz", "in memory"), ("hdf5", "streamed")], indirect=True
)
@streamed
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
    with pytest.raises(ValueError, match=r"'actions' in .* is truncated or damaged"):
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
