"""Where a run reports to: its logs, its progress bar and the terminal. Only rank 0 does."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from rlkit._extras import installed, missing
from rlkit.training.distributed.ranks import on_first_rank, rank
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.history import History
from rlkit.training.runs.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from rlkit.training.runs.saved import METRICS, settings_of

Callback = Callable[[dict[str, float]], object]
"""Takes each row of metrics.csv, and returns `True` to end the run there."""


def say(message: str) -> None:
    """Tell the user something, above any progress bar."""
    if rank() == 0:
        with suppress(OSError):  # The terminal may have closed.
            tqdm.write(f"rlkit: {message}", file=sys.stderr)


class Reporter:
    """Hands each row to metrics.csv, the loggers that the config names, and the caller's own."""

    def __init__(
        self, config: RunConfig, loggers: Sequence[Logger], callback: Callback | None
    ) -> None:
        for name in config.loggers:
            if not installed(name):
                raise missing(f"--loggers {name}", name, name)
        self._config, self._given, self._callback = config, list(loggers), callback
        self._loggers: list[Logger] = []
        self._bar: Any = None

    def open(self, folder: Path, history: History, stack: ExitStack) -> None:
        """Open the logs until `stack` closes, and give each the earlier rows that it lacks."""
        others: list[Logger] = []
        if "tensorboard" in self._config.loggers:
            board = TensorBoardLogger(folder / "tensorboard", resume=True)
            others.append(stack.enter_context(board))
        if "wandb" in self._config.loggers:
            labels = {"project": "rlkit", "name": folder.resolve().name}
            labels = {k: v for k, v in labels.items() if f"WANDB_{k.upper()}" not in os.environ}
            others.append(stack.enter_context(WandbLogger(folder, resume=True, **labels)))
        others += self._given
        for logger in others:
            logger.log_config(settings_of(self._config))
        (folder / METRICS).unlink(missing_ok=True)  # It is written afresh from the checkpoint.
        self._loggers = [CSVLogger(folder / METRICS, step_name=history.unit), *others]
        for logger in self._loggers:
            for row in history.rows:
                if row[history.unit] > logger.last_step:
                    self._log(logger, row, history.unit)

    def progress_bar(self, history: History, total: int) -> Any:
        """A context in which each row moves a progress bar."""
        self._bar = tqdm(
            total=total,
            initial=history.done,
            unit=history.unit.removesuffix("s"),
            unit_scale=True,
            disable=not self._config.progress or rank() > 0,
        )
        return self._bar

    def report_row(self, row: dict[str, float], history: History) -> None:
        """Report the newest row, or what was added to it."""
        for logger in self._loggers:
            self._log(logger, row, history.unit)
        if not self._bar.disable:
            if history.recent:
                self._bar.set_postfix_str(
                    f"recent returns {fmean(history.recent):.1f}", refresh=False
                )
            self._bar.update(history.done - self._bar.n)

    def callback_stops(self, row: dict[str, float]) -> bool:
        """Show the callback a row on rank 0, and tell every rank whether it ends the run."""

        def ask() -> bool:
            answer: Any = self._callback and self._callback(dict(row))
            # A comparison may give NumPy's bool. A count, as from `file.write`, is no request.
            return (answer.tolist() if hasattr(answer, "tolist") else answer) is True

        return bool(on_first_rank(ask))

    def _log(self, logger: Logger, row: dict[str, float], unit: str) -> None:
        step = int(row[unit])
        if isinstance(logger, CSVLogger) and logger.step_name == unit:  # It writes that itself.
            row = {name: value for name, value in row.items() if name != unit}
        try:
            logger.log(row, step)
        except OSError as error:
            warnings.warn(f"Training goes on, but a log is behind: {error}", stacklevel=1)

    def report_final(self, metrics: dict[str, float], step: int) -> None:
        """Report the last evaluation. metrics.csv needs none, with summary.json beside it."""
        for logger in self._loggers[1:]:
            logger.log(metrics, step)
