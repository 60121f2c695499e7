"""rlkit's own format: what goes in comes out, and nothing is lost or overwritten."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.collectors import Collector
from rlkit.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    SliceSampler,
    audit,
    from_episodes,
    load_dataset,
    minibatches,
    random_batches,
    save_dataset,
)
from rlkit.data.buffers import memory
from rlkit.data.datasets import rows as dataset_rows
from rlkit.specs import Composite, Unbounded
from rlkit.testing import CountingEnv

FIXTURE = Path(__file__).parent / "fixtures" / "dataset-v1"


def tiny():
    return from_episodes(
        [
            {"obs": [0.0, 1, 2], "acts": [1, 0], "rews": [5, 7], "terminated": True, "source": 0},
            {"obs": [10.0, 11], "acts": [1], "rews": [-1], "source": 1},
        ]
    )


def column(data, *key):
    return data[key].flatten().tolist()


@pytest.fixture(params=["one chunk", "many chunks"])
def _chunks(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(dataset_rows, "CHUNK_BYTES", 70)


chunked = pytest.mark.usefixtures("_chunks")


def test_version_1_stays_readable():
    data = load_dataset(FIXTURE)
    assert column(data, "observation") == [0, 1, 10]
    assert column(data, "next", "reward") == [5, 7, -1]
    assert column(data, "next", "terminated") == [False, True, False]
    assert (data == tiny()).all()


@chunked
def test_keys_groups_and_dtypes_come_back(tmp_path):
    data = tiny()
    data["../odd name/é"] = torch.rand(3, 2, dtype=torch.float64).T.contiguous().T
    data["half"] = torch.rand(3, requires_grad=True).bfloat16()
    data["nothing"] = torch.zeros(3, 0)
    data["agents"] = TensorDict(
        pixels=torch.ones(1, 2, 5).byte().expand(3, 2, 5), batch_size=[3, 2]
    )
    save_dataset(data, tmp_path / "new" / "set", metadata={"env": "Walk-v0"})
    loaded = load_dataset(tmp_path / "new" / "set")
    torch.testing.assert_close(loaded.to_dict(), data.to_dict(), rtol=0, atol=0)
    assert loaded["agents"].batch_size == (3, 2)
    manifest = json.loads((tmp_path / "new" / "set" / "dataset.json").read_text())
    assert manifest["metadata"] == {"env": "Walk-v0"}


def test_edits_of_a_loaded_dataset_never_reach_its_files(tmp_path):
    save_dataset(tiny(), tmp_path)
    data = load_dataset(tmp_path)
    data["next", "reward"].mul_(2)
    data["extra"] = torch.zeros(3)
    assert column(data, "next", "reward") == [10, 14, -2]
    assert (load_dataset(tmp_path) == tiny()).all()


@chunked
def test_envs_are_laid_back_to_back_and_their_tails_truncated(tmp_path):
    rollout = CountingEnv(3, batch_size=(2,)).rollout(5, break_when_any_done=False)
    before = rollout.clone()
    save_dataset(rollout, tmp_path / "envs")
    save_dataset(rollout.exclude("is_init", ("next", "done")).transpose(0, 1), tmp_path / "time")
    for name in ("envs", "time"):
        data = load_dataset(tmp_path / name)
        assert column(data, "observation") == [0, 1, 2, 0, 1] * 2
        assert column(data, "episode") == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3]
        assert column(data, "is_init") == [1, 0, 0, 1, 0] * 2
        assert column(data, "next", "terminated") == [0, 0, 1, 0, 0] * 2
        assert column(data, "next", "truncated") == [0, 0, 0, 0, 1] * 2
        assert column(data, "next", "done") == [0, 0, 1, 0, 1] * 2
    assert (rollout == before).all()


def test_a_cut_ends_the_members_that_still_ran(tmp_path):
    team = Composite(team=Composite(position=Unbounded((3, 1)), shape=(3,)))
    rollout = CountingEnv(4, observation_spec=team, done_groups=["team"]).rollout(2)
    save_dataset(rollout, tmp_path)
    last = load_dataset(tmp_path)["next", "team"][-1]
    assert column(last, "truncated") == [True, True, False]
    assert column(last, "terminated") == [False, False, True]
    assert audit(tmp_path) == []


@chunked
@pytest.mark.parametrize("kind", ["collector", "buffer", "no memory"])
def test_episodes_that_span_batches_are_joined(kind, tmp_path, monkeypatch):
    env = CountingEnv((2, 12), batch_size=(3,))
    env.set_seed(100)
    source = batches = list(Collector(env, frames_per_batch=12, total_frames=120))
    whole = torch.cat(batches, 1)
    if kind == "buffer":
        source = ReplayBuffer(LazyTensorStorage(90), store_once="observation")
        for batch in batches:
            source.extend(batch)
        whole = whole[:, 10:]
    if kind == "no memory":
        monkeypatch.setattr(memory, "free_memory", lambda: 0)
    save_dataset(source, tmp_path)
    data = load_dataset(tmp_path)
    assert len(data) == whole.numel()
    for number in whole["collector", "traj_ids"].unique():
        own, expected = (d[d["collector", "traj_ids"] == number] for d in (data, whole))
        assert column(own, "observation") == column(expected, "observation")
        assert column(own, "next", "terminated") == column(expected, "next", "terminated")
        assert len(own["episode"].unique()) == 1 or kind == "no memory"
    running = ~data["next", "done"][:-1]
    assert (data["next", "observation"][:-1] == data["observation"][1:])[running].all()
    assert data["next", "done"].sum() == data["is_init"].sum() == data["episode"][-1] + 1


def test_a_dataset_goes_straight_into_buffers_and_minibatches():
    data = load_dataset(FIXTURE)
    with ReplayBuffer(LazyMemmapStorage(3), SliceSampler(slice_len=2), batch_size=8) as buffer:
        buffer.extend(data)
        assert buffer.sample()["observation"][..., 0].tolist() == [[0, 1]] * 4
    assert sorted(torch.cat(list(minibatches(data, 2)))["observation"][:, 0]) == [0, 1, 10]


def test_random_batches_are_the_rows_that_indexing_gives():
    data = load_dataset(FIXTURE)
    data["team"] = TensorDict(x=torch.rand(3, 2, 4).bfloat16(), batch_size=[3, 2])
    for generator in (None, torch.Generator()):
        batches, seed = random_batches(data, 9, generator=generator), torch.manual_seed
        (seed if generator is None else generator.manual_seed)(100)
        drawn = [next(batches) for _ in range(2)]
        torch.manual_seed(100)
        for batch in drawn:
            assert (batch == data[torch.randint(3, (9,))]).all()
            assert batch["team"].batch_size == (9, 2)
            batch["observation"].zero_()
    assert column(data, "observation") == [0, 1, 10]
    for odd in (data[:0], data[None], data.to_dict(), data.clone().set("note", "text")):
        with pytest.raises((TypeError, ValueError), match="random_batches"):
            random_batches(odd, 2)


def test_nothing_is_overwritten(tmp_path):
    save_dataset(tiny(), tmp_path / "set")
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "set", tmp_path / "file", tmp_path):
        with pytest.raises(FileExistsError, match="never overwrites"):
            save_dataset(tiny()[:2], path)
    assert len(load_dataset(tmp_path / "set")) == 3
    assert (tmp_path / "file").read_text() == "mine"


def test_of_two_writers_to_one_path_the_later_loses_nothing(tmp_path):
    def overtaken():
        yield tiny()[:2]
        save_dataset(tiny(), tmp_path / "set")

    with pytest.raises(OSError, match=r"is complete in .*partial"):
        save_dataset(overtaken(), tmp_path / "set")
    assert [len(load_dataset(path)) for path in sorted(tmp_path.iterdir())] == [3, 2]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_leaves_nothing(error, tmp_path):
    def failing():
        yield tiny()
        raise error

    with pytest.raises(type(error)):
        save_dataset(failing(), tmp_path / "set")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_killed_save_leaves_no_dataset_and_does_not_block_the_next(tmp_path):
    def doomed():
        yield tiny()
        os.kill(os.getpid(), signal.SIGKILL)

    context = multiprocessing.get_context("fork")
    child = context.Process(target=save_dataset, args=(doomed(), tmp_path / "set"))
    child.start()
    child.join(30)
    assert child.exitcode == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    save_dataset(tiny(), tmp_path / "set")
    assert len(load_dataset(tmp_path / "set")) == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: tiny().to_dict(), {}, "use from_episodes"),
        (lambda: tiny()[:0], {}, "no transitions"),
        (lambda: tiny()[0], {}, "no batch dimension"),
        (
            lambda: tiny().exclude(*[("next", n) for n in ("terminated", "truncated")]),
            {},
            "how its",
        ),
        (lambda: tiny().set("note", "text"), {}, '"note" is a'),
        (lambda: [tiny(), tiny().exclude("source")], {}, 'Batch 1 differs .* "source"'),
        (lambda: tiny().set("x", torch.zeros(1, 1).expand(3, 2**40)), {}, '13,194.1 GB for "x"'),
        (tiny, {"format": "csv"}, '"rlkit" or "minari"'),
        (tiny, {"metadata": {"env": object()}}, "JSON"),
    ],
)
def test_what_cannot_be_saved_is_refused(data, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError, KeyError, OSError), match=message):
        save_dataset(data(), tmp_path / "set", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_is_not_given_the_name_of_another_format(tmp_path):
    with pytest.raises(ValueError, match=r"not as a \.npz file"):
        save_dataset(tiny(), tmp_path / "set.npz")


def test_a_nan_is_saved_with_a_warning_and_refused_on_load(tmp_path):
    data = tiny()
    data["next", "reward"][2] = torch.nan
    with pytest.warns(UserWarning, match="not finite in episode 1"):
        save_dataset(data, tmp_path)
    with pytest.raises(ValueError, match=r'\("next", "reward"\) at row 2 \(episode 1\)'):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, check=False)["next", "reward"][2].isnan()
    assert [(f.kind, f.rows) for f in audit(tmp_path)] == [("non-finite", [2])]


def rewrite(folder, change):
    manifest = json.loads((folder / "dataset.json").read_text())
    change(manifest)
    (folder / "dataset.json").write_text(json.dumps(manifest))


DAMAGE = {
    r'"action", has 5 bytes, not 24': lambda f: (f / "0.bin").write_bytes(bytes(5)),
    r'"action", does not match its checksum': lambda f: (f / "0.bin").write_bytes(bytes(24)),
    r'"action", is missing': lambda f: (f / "0.bin").unlink(),
    r"not valid JSON": lambda f: os.truncate(f / "dataset.json", 100),
    r"not the manifest": lambda f: (f / "dataset.json").write_text("[]"),
    r"version 2.*Upgrade": lambda f: rewrite(f, lambda m: m.update(version=2)),
    r"not 80,000,000,000,000": lambda f: rewrite(f, lambda m: m.update(rows=10**13)),
    r"'3' is not a size": lambda f: rewrite(f, lambda m: m.update(rows="3")),
    r"wrong entry: 'object'": lambda f: rewrite(
        f, lambda m: m["columns"][0].update(dtype="object")
    ),
    r'does not list "episode"': lambda f: rewrite(f, lambda m: m["columns"].pop(1)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_dataset_is_refused_by_key(message, tmp_path):
    DAMAGE[message](shutil.copytree(FIXTURE, tmp_path / "set"))
    for read in (load_dataset, audit):
        with pytest.raises(ValueError, match=message):
            read(tmp_path / "set")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_rows_are_drawn_from_a_dataset_larger_than_ram(tmp_path):
    width = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1000
    rows = 2000  # Twice the machine's memory, in a file of holes.
    ends = torch.ones(rows, 1, dtype=torch.bool)
    save_dataset(TensorDict({("next", "truncated"): ends}, [rows]), tmp_path)
    entry = {"key": ["pixels"], "file": "big.bin", "dtype": "uint8", "shape": [width], "crc32": 0}
    rewrite(tmp_path, lambda manifest: manifest["columns"].append(entry))
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(rows * width - 1)
        file.write(b"\7")
    data = load_dataset(tmp_path, check=False)
    assert data["pixels"][torch.tensor([5, rows - 1]), -2:].tolist() == [[0, 0], [0, 7]]
    (tmp_path / "big.bin").unlink()


def test_converting_saving_and_auditing_hold_only_chunks_in_memory(tmp_path, monkeypatch):
    steps = {
        "acts": np.zeros(1000, int),
        "rews": np.ones(1000),
        "timeouts": np.arange(1000) % 50 == 49,
    }
    pixels = np.random.default_rng(0).integers(256, size=(1020, 100, 100), dtype=np.uint8)
    np.savez(tmp_path / "pixels.npz", obs=pixels, **steps)
    monkeypatch.setattr(dataset_rows, "CHUNK_BYTES", 250_000)
    monkeypatch.setattr(memory, "free_memory", lambda: 1_000_000)
    tracemalloc.start()
    try:
        data = load_dataset(tmp_path / "pixels.npz", scratch_dir=tmp_path / "scratch")
        save_dataset(data, tmp_path / "set")
        assert audit(tmp_path / "set") == []
        assert tracemalloc.get_traced_memory()[1] < pixels.nbytes / 4
    finally:
        tracemalloc.stop()
    expected = pixels.reshape(20, 51, 100, 100)[:, 1:].reshape(1000, 100, 100)
    assert np.array_equal(load_dataset(tmp_path / "set")["next", "observation"], expected)
    assert list((tmp_path / "scratch").iterdir()) == []
