"""CSV, TensorBoard and Weights & Biases behind one interface."""

import csv
import io
import json
import math
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase

from rlkit._disk import atomic_write, write_json
from rlkit._extras import require
from rlkit._tensordicts import flatten
from rlkit.training.runs.metrics import read_metrics

Metrics = Mapping[Any, Any] | TensorDictBase


def scalars(metrics: Metrics) -> dict[str, float]:
    """The single numbers among the values, with nested keys joined by dots."""
    found: dict[str, float] = {}
    value: Any
    for path, value in flatten(metrics).items():
        name = ".".join(path)
        if type(value) not in (float, int):  # Plain numbers, which most rows hold, need no look.
            if math.prod(getattr(value, "shape", ())) != 1:
                continue
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(number, int | float):
                raise TypeError(f"A metric is a number, but {name!r} is {value!r}.")
            value = int(number) if isinstance(number, int) else float(number)
        found[name] = value
    return found


def column_name(name: str, taken: Container[str]) -> str:
    """A metric's name, or `logged.NAME` if the log has a column of its own with that name."""
    return f"logged.{name}" if name in taken else name


def as_cell(text: str) -> str:
    """The text behind an apostrophe, if a spreadsheet would take it for a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r'")) else text


class Logger(ABC):
    """Records numbers against a step. A subclass implements `write`, and what else it needs.

    Attributes:
        last_step: The latest step that the log holds, an earlier process's included, or -1.
    """

    last_step = -1
    _step = 0

    def log(self, metrics: Metrics, step: int) -> None:
        """Record the scalars of a mapping or a TensorDict. Larger tensors are passed over.

        Steps never fall. In a resumed log, the first call may go back to where a checkpoint was
        taken, and no step is then recorded twice.
        """
        if not isinstance(step, Integral) or step < self._step:
            raise ValueError(
                f"A step is a whole number that never falls, but got {step!r} after {self._step}."
            )
        self.write(scalars(metrics), int(step))
        self._step = self.last_step = int(step)

    @abstractmethod
    def write(self, metrics: dict[str, float], step: int) -> None:
        """Record what `log` has checked and flattened."""

    def log_config(self, config: Mapping[str, Any]) -> None:  # noqa: B027
        """Record the settings of the run."""

    def close(self) -> None:  # noqa: B027
        """Write out what is left. Closing twice does no harm."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _refuse_unless(resume: bool, path: Path) -> None:
    if not resume:
        raise FileExistsError(
            f"{path} holds a log already. Pass resume=True to continue it, or log elsewhere."
        )


class CSVLogger(Logger):
    """A file with a row for each step. It grows by a column when a new name appears.

    Settings go to a file beside it, whose name ends in `.config.json`. A metric that has the name
    of the step goes into `logged.NAME`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, CSVLogger(f"{folder}/log.csv") as logger:
    ...     logger.log({"loss": 0.5}, step=1)
    ...     logger.log({"loss": 0.25, "return": 9}, step=2)
    ...     logger.path.read_text().split()
    ['step,loss,return', '1,0.5,', '2,0.25,9']
    """

    def __init__(
        self, path: str | os.PathLike[str], *, step_name: str = "step", resume: bool = False
    ) -> None:
        self.path, self.step_name = Path(path), step_name
        self._rows: list[dict[str, float]] = []
        self._columns: dict[str, None] = {}
        self._last_row_at = 0  # Where the last row starts in the file.
        self._stamp: tuple[int, int] | None = None  # The file's, when this logger last wrote it.
        if self.path.exists() and self.path.stat().st_size:
            _refuse_unless(resume, self.path)
            self._rows = read_metrics(self.path, [step_name])
            self.last_step = int(self._rows[-1][step_name]) if self._rows else -1
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, metrics: dict[str, float], step: int) -> None:
        row: dict[str, float] = {self.step_name: step}
        row |= {column_name(name, [self.step_name]): value for name, value in metrics.items()}
        if not self._columns:  # The first write of a resumed log may go back.
            self._rows = [old for old in self._rows if old[self.step_name] < step]
        same_step = bool(self._rows) and self._rows[-1][self.step_name] == step
        if same_step:
            row = self._rows.pop() | row
        self._rows.append(row)
        # A spreadsheet may have saved the file in its own dialect, or the last write have failed.
        stamp, self._stamp = self._stamp, None
        if stamp and stamp == _stamp(self.path) and row.keys() <= self._columns.keys():
            self._write_last_row(self._last_row_at if same_step else stamp[0])
        else:
            self._rewrite()
        self._stamp = _stamp(self.path)

    def _line(self, row: dict[str, float]) -> bytes:
        """Numbers need no quotes, and joining them is faster than a `csv.DictWriter`."""
        return ",".join([str(row.get(name, "")) for name in self._columns]).encode() + b"\r\n"

    def _write_last_row(self, at: int) -> None:
        with open(self.path, "r+b") as file:
            self._last_row_at = file.seek(at)
            file.write(self._line(self._rows[-1]))
            file.truncate()

    def _rewrite(self) -> None:
        self._columns = dict.fromkeys(name for row in self._rows for name in row)
        csv.writer(header := io.StringIO()).writerow(map(as_cell, self._columns))
        lines = [header.getvalue().encode(), *map(self._line, self._rows)]
        with atomic_write(self.path, durable=False) as draft:
            self._last_row_at = draft.write_bytes(b"".join(lines)) - len(lines[-1])

    def log_config(self, config: Mapping[str, Any]) -> None:
        write_json(self.path.with_suffix(".config.json"), dict(config))


def _stamp(path: Path) -> tuple[int, int] | None:
    """The size of a file and the time of its last change, or None if it is gone."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class TensorBoardLogger(Logger):
    """Event files in a folder, for `tensorboard --logdir`. It needs the `tensorboard` extra."""

    def __init__(self, folder: str | os.PathLike[str], *, resume: bool = False) -> None:
        require("tensorboard", "Logging to TensorBoard", "tensorboard")
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter

        self.folder = Path(folder)
        if any(self.folder.glob("*tfevents*")):
            _refuse_unless(resume, self.folder)
            events = EventAccumulator(str(self.folder)).Reload()
            steps = (
                event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)
            )
            self.last_step = max(steps, default=-1)
        self._writer = SummaryWriter(str(self.folder))
        self._begun = False

    def write(self, metrics: dict[str, float], step: int) -> None:
        if not self._begun:  # This mark makes readers drop what was logged from this step on.
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            mark = Event(session_log=SessionLog(status=SessionLog.START))
            self._writer._get_file_writer().add_event(mark, step)  # noqa: SLF001
            self._begun = True
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_config(self, config: Mapping[str, Any]) -> None:
        text = json.dumps(dict(config), indent=2, default=str)
        self._writer.add_text("config", f"```\n{text}\n```", max(self.last_step, 0))

    def close(self) -> None:
        self._writer.close()


class WandbLogger(Logger):
    """A run on Weights & Biases, with its files in `folder`/wandb. It needs the `wandb` extra.

    `resume=True` continues the run whose id is kept there. W&B cannot take steps back, so those
    that it has are passed over. `options`, such as `project`, `name` or `mode`, go to `wandb.init`.
    W&B's error reports and telemetry are off, unless `WANDB_ERROR_REPORTING` says otherwise.
    If an exception leaves its `with` block, the run shows as failed.

    Attributes:
        run: The `wandb.Run`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, resume: bool = False, **options: Any
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = require("wandb", "Logging to Weights & Biases", "wandb")
        self._record = Path(folder) / "wandb" / "rlkit.json"
        kept: dict[str, Any] = {"id": secrets.token_hex(6), "last_step": -1}
        if self._record.exists():
            _refuse_unless(resume, self._record.parent)
            kept = json.loads(self._record.read_bytes())
        self._record.parent.mkdir(parents=True, exist_ok=True)
        defaults = {"resume": "allow", "reinit": "create_new", "dir": str(folder)}
        defaults["id"] = os.environ.get("WANDB_RUN_ID") or kept["id"]
        try:
            self.run = wandb.init(**defaults | options)
        except wandb.Error as error:
            raise RuntimeError(
                f"Weights & Biases did not start: {error} Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error
        if self.run.offline:  # No server tells how far the log has come.
            self.last_step = kept["last_step"] if self.run.id == kept["id"] else -1
        elif self.run.resumed:
            self.last_step = self.run.step - 1
        self._sent = self._open_step = self.last_step
        self._closed = False
        self._remember()

    def _remember(self) -> None:
        self._sent = self._open_step
        record = {"format_version": 1, "id": self.run.id, "last_step": self._sent}
        write_json(self._record, record, durable=False)

    def write(self, metrics: dict[str, float], step: int) -> None:
        if step > self._sent:
            self.run.log(metrics, step=step)  # It holds a step back until a later one comes.
            if step > self._open_step:
                self._remember()
                self._open_step = step

    def log_config(self, config: Mapping[str, Any]) -> None:
        self.run.config.update(dict(config), allow_val_change=True)

    def close(self) -> None:
        self._finish(0)

    def __exit__(self, *exception: object) -> None:
        error = exception[1]
        if isinstance(error, KeyboardInterrupt):
            self._finish(255)  # W&B shows that as killed.
        else:
            self._finish(int(bool(error.code if isinstance(error, SystemExit) else error)))

    def _finish(self, exit_code: int) -> None:
        if not self._closed:
            self._closed = True
            self.run.finish(exit_code=exit_code)
            self._remember()
