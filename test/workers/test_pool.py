"""The pool of workers, apart from envs."""

import errno
import importlib.util
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

from rlkit._workers import channel, pickling, shared, supervisor
from rlkit._workers.pool import Pool


class OwnError(Exception):
    pass


class PickyError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


LOCK = threading.Lock()


class Locked:
    def method(self):
        return LOCK.locked()


class Servant:
    def __init__(self, note):
        self.note, self.on_close = note, None

    def run(self, function, *args):
        return function(*args)

    def attach(self, arrays):
        self.arrays = arrays

    def write(self, row):
        self.arrays["rows"][row] += row + 1

    def close_with(self, function):
        self.on_close = function

    def close(self):
        if self.on_close:
            self.on_close()


def throw(make):
    raise make()


@pytest.fixture
def pool():
    with closing(Pool([Servant] * 2, start_method="fork", timeout=60)) as pool:
        yield pool


def test_workers_write_into_shared_arrays(pool):
    layout = {"odd": ((3,), np.uint8), "none": ((0,), bool), "rows": ((2, 2), np.float64)}
    arrays = pool.share("attach", layout)
    arrays["rows"][...] = 10
    pool.scatter("write", [0, 1])
    assert arrays["rows"].tolist() == [[11, 11], [12, 12]]
    assert arrays["rows"].flags.aligned
    assert not arrays["odd"].any()


def test_large_messages_pass_both_ways(pool):
    data = os.urandom(3 * 2**20)
    assert pool.call("run", bytes.upper, data) == [data.upper()] * 2


def test_answers_can_be_taken_as_they_come(pool, tmp_path):
    def wait_for(path):
        while not path.exists():
            time.sleep(0.01)
        return "late"

    pool.send(0, "run", wait_for, tmp_path / "go")
    pool.send(1, "run", str, "early")
    assert pool.ready() == [1]
    assert pool.receive([1]) == ["early"]
    (tmp_path / "go").touch()
    assert pool.receive(pool.ready()) == ["late"]
    assert pool.ready() == []


def test_commands_queue_up_in_order_whatever_their_size(pool):
    messages = [bytes([i % 256]) * size for i, size in enumerate([2**21] * 3 + [1] * 1000)]
    for message in messages:
        pool.send(0, "run", bytes, message)
    arrays = pool.send_memory(0, "attach", {"rows": ((1,), np.int64)})
    pool.send(0, "write", 0)
    assert [pool.receive([0])[0] for _ in range(len(messages) + 2)] == [*messages, None, None]
    assert arrays["rows"].tolist() == [1]


def test_the_timeout_is_for_each_queued_command():
    with closing(Pool([Servant], start_method="fork", timeout=1)) as pool:
        for seconds in (0.4, 0.4, 0.4, 600):
            pool.send(0, "run", time.sleep, seconds)
        assert [pool.receive([0]) for _ in range(3)] == [[None]] * 3
        with pytest.raises(TimeoutError):
            pool.receive([0])


def test_errors_keep_their_type_where_they_can_and_the_pool_carries_on(pool):
    cases = [
        (lambda: OwnError("own"), OwnError, "own"),
        (lambda: KeyError("key"), KeyError, "key"),
        (lambda: FileNotFoundError(2, "lost"), FileNotFoundError, "lost"),
        (lambda: BrokenPipeError("a simulator's"), BrokenPipeError, "simulator"),
        (lambda: PickyError(code=4), RuntimeError, "PickyError: code 4"),
        (lambda: OwnError(threading.Lock()), RuntimeError, "OwnError"),
    ]
    for make, kind, text in cases:
        with pytest.raises(kind, match=f"(?s){text}.*In worker 0:.*in throw"):
            pool.call("run", throw, make)
    with pytest.raises(TypeError, match="result of run cannot be sent"):
        pool.call("run", lambda: threading.Lock())
    with pytest.raises(TypeError, match="arguments of run cannot be sent"):
        pool.call("run", str, threading.Lock())
    assert pool.call("run", abs, -2) == [2, 2]


def test_a_class_comes_back_from_a_forked_worker_as_the_original():
    class Local(Exception):
        def method(self):
            pass

    def make(_):
        return SimpleNamespace(local=Local, locked=Locked, close=int)

    methods = Local.method, Locked.method
    with closing(Pool([make], start_method="fork")) as pool:
        assert [type(pool.call(name)[0]) for name in ("local", "locked")] == [Local, Locked]
    assert (Local.method, Locked.method) == methods


@pytest.mark.skipif(sys.platform == "win32", reason="stops a process")
def test_a_worker_that_stalls_in_the_middle_of_a_message_times_out():
    with closing(Pool([Servant], start_method="fork", timeout=0.5)) as pool:
        os.kill(pool.call("run", os.getpid)[0], signal.SIGSTOP)
        with pytest.raises(TimeoutError, match=r"timeout of 0\.5 s"):
            pool.call("run", len, bytes(2**23))


def test_a_death_is_noticed_while_waiting_for_another_worker(pool):
    pool.send(0, "run", time.sleep, 600)
    pool.send(1, "run", exec, "raise SystemExit('gave up')", {})
    with pytest.raises(RuntimeError, match="Worker 1 ended with exit code 1"):
        pool.receive([0])
    assert pool.closed


@pytest.mark.parametrize("method", ["send", "receive"])
def test_an_interrupted_message_closes_the_pool(pool, monkeypatch, method):
    pids, original = pool.call("run", os.getpid), getattr(channel.Channel, method)

    def interrupted(*args):
        original(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(channel.Channel, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            pool.call("run", os.getpid)
    assert pool.closed
    with pytest.raises(RuntimeError, match=r"closed, because .* interrupted"):
        pool.call("run", os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


def test_unread_answers_do_not_keep_workers_from_closing(pool, tmp_path):
    pool.scatter("close_with", [(tmp_path / name).touch for name in "ab"])
    for index in range(2):
        pool.send(index, "run", bytes, 2**22)
    pool.close()
    pool.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_workers_that_hang_or_fail_in_closing_are_ended_with_a_warning(monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE", 1.0)
    pool = Pool([Servant] * 2, start_method="fork")
    pool.scatter("close_with", [lambda: time.sleep(600), lambda: 1 / 0])
    with pytest.warns(RuntimeWarning, match="worker 0 was killed .* worker 1 ended with .* 1"):
        pool.close()


@pytest.mark.skipif(sys.platform == "win32", reason="there the memory is not a file")
def test_memory_that_cannot_be_reserved_is_refused(monkeypatch):
    with pytest.raises(MemoryError, match=r"need 1,073,741,824\.0 MiB"):
        shared.SharedArrays({"huge": ((2**50,), np.uint8)})

    def full(*_):
        raise OSError(errno.ENOSPC, "Someone else was faster")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(MemoryError, match=r"need 1\.0 MiB"):
        shared.SharedArrays({"small": ((2**20,), np.uint8)})


@pytest.mark.skipif(sys.platform == "win32", reason="there the memory is not a file")
def test_memory_is_shared_where_there_is_no_dev_shm(monkeypatch, tmp_path):
    monkeypatch.setattr(shared, "_FOLDER", str(tmp_path / "absent"))
    layout = {"x": ((2,), np.int32)}
    here, there = channel.pipe()
    with here, there, closing(shared.SharedArrays(layout)) as memory:
        memory.send(here)
        shared.receive(there, layout)["x"][1] = 5
    assert memory.arrays["x"].tolist() == [0, 5]


@pytest.mark.parametrize("name", ["loaded_from_a_path", "json.loaded_from_a_path", "colorsys"])
def test_code_that_a_new_process_would_not_find_is_sent_whole(name, tmp_path, monkeypatch):
    (tmp_path / "code.py").write_text("K = 3\ndef triple(x): return K * x")
    spec = importlib.util.spec_from_file_location(name, tmp_path / "code.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, module)
        body = pickling.dumps((module.triple, Pool))
    triple, by_name = pickle.loads(body)
    assert (triple(2), by_name) == (6, Pool)
    assert b"check_open" not in body
    assert not cloudpickle.list_registry_pickle_by_value()
