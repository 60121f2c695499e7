"""Each logger's files, read back by the library that would show them."""

import csv
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from rlkit.recipes import learn_from_replay, ppo, sac, td3
from rlkit.training import CSVLogger, Logger, Run, TensorBoardLogger, WandbLogger


@pytest.fixture(autouse=True)
def _wandb_stays_here(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in [("MODE", "offline"), ("ERROR_REPORTING", "false"), ("SILENT", "true")]:
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def read_csv(folder, name, step="step"):
    with (folder / "metrics.csv").open() as file:
        return [(int(row[step]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def read_tensorboard(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(e.step, e.value) for e in EventAccumulator(str(folder)).Reload().Scalars(name)]


def wandb_records(folder):
    """The records of the offline logs: chunks with 7-byte headers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        data, at, body = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            body, at = body + data[at + 7 : at + 7 + size], at + 7 + size
            at += left if (left := -at % 32768) < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(body)
                body = b""


def items(entries):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in entries}


def read_wandb(folder, name):
    rows = [items(r.history.item) for r in wandb_records(folder) if r.HasField("history")]
    return [(row["_step"], row[name]) for row in rows if name in row]


KINDS = {
    "csv": (lambda folder, **options: CSVLogger(folder / "metrics.csv", **options), read_csv),
    "tensorboard": (TensorBoardLogger, read_tensorboard),
    "wandb": (WandbLogger, read_wandb),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_resumed_from_an_earlier_step_has_each_step_once(kind, tmp_path):
    pytest.importorskip(kind)
    make, read = KINDS[kind]
    with make(tmp_path) as logger:
        logger.log_config({"lr": 0.5})
        for step in range(4):
            logger.log(TensorDict({("a", "loss"): step / 2, "td_error": torch.ones(3)}), step)
            logger.log({"return": step * 100}, step)
        with pytest.raises(ValueError, match="never falls"):
            logger.log({"return": 0}, 2)
        with pytest.raises(TypeError, match="'note' is 'good'"):
            logger.log({"note": "good"}, 5)
    logger.close()
    with pytest.raises(FileExistsError, match="resume=True"):
        make(tmp_path)
    with make(tmp_path, resume=True) as logger:
        assert logger.last_step == 3
        for step in range(2, 6):
            logger.log({"a": {"loss": step / 2}, "return": step * 100}, step)
    assert read(tmp_path, "a.loss") == [(step, step / 2) for step in range(6)]
    assert read(tmp_path, "return") == [(step, step * 100) for step in range(6)]


def test_a_spreadsheet_may_save_the_file_while_it_grows(tmp_path):
    with CSVLogger(path := tmp_path / "metrics.csv") as logger:
        logger.log({"loss": 0.5}, 1)
        path.write_text("step;loss;\n1;0,5;", encoding="utf-8-sig")
        logger.log({"loss": 0.25}, 2)
    assert read_csv(tmp_path, "loss") == [(1, 0.5), (2, 0.25)]


def test_a_run_continues_every_log(tiny, at_frame):
    pytest.importorskip("tensorboard"), pytest.importorskip("wandb")
    config = tiny(resume=True, loggers=("wandb",))
    at_frame(32, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        ppo.train(config)
    config.loggers = ("tensorboard", "wandb")  # One that joins later is given the earlier rows.
    at_frame(96, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ppo.train(config)
    summary, folder = ppo.train(config), Path(config.out)

    expected = read_csv(folder, "loss_critic", "frames")
    assert [step for step, _ in expected] == list(range(16, 129, 16))
    assert read_wandb(folder, "loss_critic") == expected
    board = read_tensorboard(folder / "tensorboard", "loss_critic")
    assert board == [(step, pytest.approx(value)) for step, value in expected]
    assert read_wandb(folder, "final_eval_return") == [(128, summary["eval_return"])]
    records = list(wandb_records(folder))
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    logged = items(item for record in records for item in record.config.update)
    assert (logged["algorithm"], logged["hidden_sizes"]) == ("ppo", [8])


def test_a_run_takes_a_users_logger(tiny):
    class Steps(Logger):
        def __init__(self):
            self.seen = []

        def write(self, metrics, step):
            self.seen.append((step, "final_eval_return" in metrics))

    config, logger = tiny("sac", frames=32), Steps()
    with Run(config, loggers=[logger]) as run:
        collector = sac.make_collector(config)
        critics = [config.make_critic(collector.env)]
        learn_from_replay(run, collector, sac.DiscreteSACLoss(collector.policy, critics))
    assert logger.seen == [(16, False), (32, False), (32, True)]


def test_an_unknown_or_missing_logger_is_refused_before_a_folder_is_made(tiny, monkeypatch):
    with pytest.raises(ValueError, match="loggers must be a list"):
        replace(config := tiny(), loggers=("mlflow",))
    monkeypatch.setattr("rlkit.training.runs.reporter.installed", lambda name: False)
    with pytest.raises(ImportError, match=r"\[wandb\]"):
        ppo.train(replace(config, loggers=("wandb",)))
    assert not Path(config.out).exists()


def test_a_csv_file_keeps_every_name_as_text(tmp_path):
    metrics = {"step": 9, "=1+1": 1, "-log_prob": 2, "two\nlines": 3, "'a,b": torch.tensor([4])}
    with CSVLogger(path := tmp_path / "metrics.csv") as logger:
        logger.log(metrics, 0)
    with CSVLogger(path, resume=True) as logger:
        logger.log(metrics, 1)
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["step", "logged.step", "'=1+1", "'-log_prob", "two\nlines", "''a,b"]
    assert rows == [[step, "9", "1", "2", "3", "4"] for step in "01"]


def test_a_row_has_all_that_was_logged_since_the_last_and_nothing_older(tiny):
    config, rows = tiny(frames=32), []
    with Run(config, callback=rows.append) as run, ppo.make_collector(config) as collector:
        learner = config.make_learner(torch.nn.Linear(1, 1))
        for turn, _ in enumerate(run.batches(collector, learner)):
            run.log({"first": 1} if not turn else {}, frames=7, train_return=8)
            run.log({"second": 2})
        run.log(afterwards=3)
        run.finish()
    expected = {"second": 2, "logged.frames": 7, "logged.train_return": 8}
    assert rows[0].items() >= {"frames": 16, "first": 1, **expected}.items()
    assert "first" not in rows[1]
    assert read_csv(Path(config.out), "afterwards", "frames") == [(32, 3)]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_terms_of_a_delayed_actor_are_logged(tiny, compile):
    rows = []
    td3.train(tiny("td3", "Pendulum-v1", frames=48, compile=compile), rows.append)
    assert ["loss_actor" in row for row in rows] == [False, True, True]


def test_wandb_takes_the_given_id_and_shows_a_crash(tiny, at_frame, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    at_frame(32, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ppo.train(config := tiny(frames=32, resume=True, loggers=("wandb",)))
    ppo.train(config)
    records = list(wandb_records(Path(config.out)))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert {record.run.run_id for record in records if record.HasField("run")} == {"mine"}
