"""A checkpoint on disk: beside other files, damaged, interrupted and shared."""

import contextlib
import errno
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

from rlkit.training import load, read_checkpoint, save
from rlkit.training.checkpoints import saving

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint_v1"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def loaded(path, name="box"):
    box = Box()
    load(path, **{name: box})
    return box.state


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".lock"}


def file_of(folder, name):
    return folder / json.loads((folder / "checkpoint.json").read_text())["objects"][name]["file"]


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.json", "model.safetensors"])
def test_foreign_folders_and_files_are_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match=name):
            save(path, box=Box(1))
    assert contents(tmp_path) == {name: b"{}"}


@posix
def test_files_are_as_readable_as_any_other_and_loading_writes_nothing(tmp_path):
    save(folder := tmp_path / "c", box=Box(torch.ones(1)))
    (tmp_path / "plain").touch()
    assert file_of(folder, "box").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (folder / "checkpoint.lock").unlink(missing_ok=True)
    before = sorted(os.listdir(folder))
    assert (loaded(folder), sorted(os.listdir(folder))) == (1, before)


def test_a_load_that_a_save_overtakes_reads_the_new_checkpoint(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        save(tmp_path, a=Box(2), b=Box(2))
        return saving.read_tensors(*arguments)

    save(tmp_path, a=Box(1), b=Box(1))
    monkeypatch.setattr(saving, "read_tensors", overtaken)
    assert read_checkpoint(tmp_path) == {"a": 2, "b": 2}


def test_saving_again_removes_only_the_old_checkpoint(tmp_path):
    save(tmp_path, box=Box(1), other=Box(1))
    (tmp_path / "mine.safetensors").write_text("mine")
    save(tmp_path, box=Box(2))
    assert loaded(tmp_path) == 2
    assert len(contents(tmp_path)) == 4  # manifest, box, generator and the user's file
    assert (tmp_path / "mine.safetensors").read_text() == "mine"


@pytest.mark.parametrize("harm", ["truncate", "flip", "delete", "cut manifest", "edit manifest"])
def test_damage_is_refused_by_name_and_can_be_saved_over(tmp_path, harm):
    save(tmp_path, a=Box(1), b=Box([torch.ones(9), "text"]))
    file = tmp_path / "checkpoint.json" if "manifest" in harm else file_of(tmp_path, "b")
    data = file.read_bytes()
    file.write_bytes(
        {"flip": data[:-1] + b"x", "edit manifest": data.replace(b"text", b"tent")}.get(
            harm, data[:-4]
        )
    )
    if harm == "delete":
        file.unlink()
    a = Box(0)
    with pytest.raises(ValueError, match=f"damaged.*{file.name}"):
        load(tmp_path, a=a, b=Box())
    assert a.state == 0
    save(tmp_path, box=Box(3))
    assert (loaded(tmp_path), len(contents(tmp_path))) == (3, 3)


def test_a_newer_version_is_neither_loaded_nor_replaced(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "c")
    file = folder / "checkpoint.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    before = contents(folder)
    for call in (load, save):
        with pytest.raises(ValueError, match="version 2"):
            call(folder, box=Box())
    assert contents(folder) == before


@posix
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    import resource

    save(tmp_path, box=Box(1))
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for state in (torch.ones(100_000), "x" * 400_000):  # fails in the tensors, then the manifest
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            with pytest.raises(OSError, match="unharmed") as caught:
                save(tmp_path, box=Box(state))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert contents(tmp_path) == before


def save_until(point, stop, folder, **objects):
    """Save, calling `stop` just before the call to the file system that has number `point`."""
    calls = iter(range(10**6))
    names = {"mkdir", "flush", "write", "fsync", "replace", "unlink"}

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in names and next(calls) == point:
            stop()

    sys.setprofile(watch)
    try:
        save(folder, **objects)
    finally:
        sys.setprofile(None)


def killed(point, folder, **objects):
    child = os.fork()
    if not child:
        try:
            save_until(point, lambda: os.kill(os.getpid(), signal.SIGKILL), folder, **objects)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def interrupted(point, folder, **objects):
    try:
        save_until(point, lambda: signal.raise_signal(signal.SIGINT), folder, **objects)
    except KeyboardInterrupt:
        return True
    return False


def out_of_space(point, folder, **objects):
    full = []

    def fail():
        full.append(OSError(errno.ENOSPC, "No space left on device"))
        raise full[0]

    with contextlib.suppress(OSError):
        save_until(point, fail, folder, **objects)
    return bool(full)


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("stopped", [killed, interrupted, out_of_space])
def test_a_save_stopped_at_any_point_leaves_one_whole_checkpoint(tmp_path, stopped):
    def boxes(value):
        return {"a": Box(torch.full((300,), value)), "b": Box(torch.full((3,), value))}

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    found = []
    while True:
        save(tmp_path, **boxes(1.0))
        assert len(contents(tmp_path)) == 4
        if not stopped(len(found), tmp_path, **boxes(2.0)):
            break
        objects = boxes(0.0)
        load(tmp_path, **objects)
        (value,) = torch.cat([box.state for box in objects.values()]).unique().tolist()
        found.append(value)
    signal.signal(signal.SIGINT, handler)
    # A save survives some errors, such as a folder that cannot be synced.
    assert found == sorted(found) or stopped is out_of_space
    assert found.count(1.0) > 8
    assert found.count(2.0) > 3


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_what_a_killed_first_save_left_can_be_saved_over(tmp_path):
    assert killed(4, tmp_path, box=Box(torch.ones(3)))
    assert contents(tmp_path)
    save(tmp_path, box=Box(2))
    assert (loaded(tmp_path), len(contents(tmp_path))) == (2, 3)


@posix
def test_concurrent_saves_and_loads_see_whole_checkpoints(tmp_path):
    def saver(value):
        for _ in range(10):
            save(tmp_path, box=Box(torch.full((1000,), value)), other=Box())

    saver(0)
    threads = [threading.Thread(target=saver, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert len(loaded(tmp_path).unique()) == 1
    assert loaded(tmp_path)[0] in (1, 2)
