"""From the rows of a log to transitions: where episodes end, and what follows each row."""

from typing import NoReturn

import numpy as np
import torch

from rlkit._tensordicts import Leaves
from rlkit.data.continuity import DONE, IS_INIT, TERMINATED, TRUNCATED, is_out_of_order
from rlkit.data.datasets.ends import LoadOptions, Signs, compare_steps, settle_ends
from rlkit.data.datasets.info import CUT_REWARD
from rlkit.data.datasets.rows import Chunks, Scratch, row_bytes, spans
from rlkit.data.tables.joins import check_file_order
from rlkit.data.tables.log import ACTION, COST, REWARD, Log
from rlkit.data.tables.options import TableOptions
from rlkit.data.tables.order import sort_rows
from rlkit.data.tables.picking import MARKS


def _empty(values: np.ndarray) -> np.ndarray:
    """`[rows, width]`: the cells that were empty."""
    return (np.isnan(values) if values.dtype.kind == "f" else values < 0).reshape(len(values), -1)


class Steps:
    """The rows of a log that have an action, episode by episode.

    A last row without an action is no step. It holds the final observation of the step before it.
    """

    def __init__(self, log: Log, options: TableOptions, load: LoadOptions) -> None:
        self._log, self._options = log, options
        self._observed = list(dict.fromkeys(column.key for column in log.observation_columns))
        flags = {
            role: log.take(role, name).values.to_numpy()
            for role in MARKS
            for name in log.names[role]
        }
        order = sort_rows(log, options, flags)
        rows, last, gaps = order.rows, np.append(order.marked, True), np.append(order.gaps, False)
        flags = {role: values[rows] for role, values in flags.items()}
        if "is_init" in flags:
            last[:-1] |= flags.pop("is_init")[1:]
        self._paid = {key: log.arrays[key][rows, 0] for key in (REWARD, COST) if key in log.arrays}
        flagged = np.logical_or.reduce([np.zeros_like(last), *flags.values()])
        final, first = self._find_finals(rows, last | gaps, flagged)
        self._leave_out(load, "final", rows[final & ~first])
        self._leave_out(load, "alone", rows[final & first])
        # What is said of a final row holds for the step before it.
        before = np.roll(final & ~first, -1)
        for marks in (last, gaps, *flags.values()):
            marks |= before & np.roll(marks, -1)
        steps = ~final
        self._rows, self._after = rows[steps], np.roll(rows, -1)[steps]
        self._has_final = before[steps]
        if not len(self._rows):
            raise ValueError(f"{log.sheets[0].where} has no row with both an action and a reward.")
        self._has_next = np.full(len(self._rows), bool(options.next_observation))
        self._paid = {key: values[steps] for key, values in self._paid.items()}
        flags = {role: values[steps] for role, values in flags.items()}
        self._terminated, self._done = self._find_ends(flags, last[steps], gaps[steps], load)
        if not options.time:
            ended = final.copy()
            ended[steps] = self._done & ~self._has_final
            check_file_order(log, options, rows, ended)
        self._link(load)

    def _refuse(self, row: int, name: str, why: str) -> NoReturn:
        raise ValueError(f"{self._log.locate(row)}: {name} is empty or NaN, {why}")

    def _leave_out(self, load: LoadOptions, why: str, rows: np.ndarray) -> None:
        log, rows = self._log, np.sort(rows)
        parts = np.split(log.rows[rows], np.searchsorted(rows, log.starts[1:-1]))
        for sheet, part in zip(log.sheets, parts, strict=True):
            load.leave_out(sheet.where, why, part.tolist())

    def _find_finals(
        self, rows: np.ndarray, last: np.ndarray, flagged: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that hold only a final observation, and those that start an episode."""
        log, paid_next = self._log, self._options.reward_row == "next"
        blanks = _empty(log.arrays[ACTION])
        for row, place in np.argwhere(blanks != blanks[:, :1])[:1]:
            name = log.names["action"][place if blanks[row, place] else 0]
            self._refuse(row, name, "unlike the rest of the action. Fill it in.")
        no_action = blanks[rows, 0]
        # A flag may stand on the last step, with the final row after it. That row is no first
        # row of the next episode with a cell missing, if its id ends or if all flags are so.
        early = flagged & ~last & np.roll(no_action, -1)
        if (early != (flagged & ~no_action)).any():
            early &= np.roll(last, -1)
        last = last | (flagged & ~early) | np.roll(early, 1)
        first = np.roll(last, 1)
        if paid_next:
            self._paid = {k: np.where(last, np.nan, np.roll(v, -1)) for k, v in self._paid.items()}
        if self._options.empty_reward:
            for values in self._paid.values():
                values[np.isnan(values) & ~no_action & ~(last & paid_next)] = 0
        unpaid = np.isnan(self._paid[REWARD])
        final = last & (no_action | unpaid)
        if not final[last].all():  # Among full last rows, one empty cell is a slip.
            final &= no_action & unpaid
        final &= ~first | unpaid
        why = "which it may be only in last rows that hold just a final observation. Fill it in."
        for row in np.flatnonzero(no_action & ~final)[:1]:
            self._refuse(rows[row], log.names["action"][0], why)
        for (role,), values in self._paid.items():
            missing = np.isnan(values) & ~final
            for row in np.flatnonzero(missing)[:1]:
                hint = " If an empty cell means 0, pass empty_reward='zero'."
                if not paid_next and np.array_equal(missing, first & ~final):
                    hint += " If it comes a row after its action, pass reward_row='next'."
                self._refuse(rows[row + paid_next], log.names[role][0], why + hint)
            extra = np.flatnonzero(final & ~first)
            extra = extra[np.nan_to_num(values[extra]) != 0]
            if len(extra) and self._options.reward_row is None:
                raise ValueError(
                    f"{log.locate(rows[extra[0]])}: {log.names[role][0]} is {values[extra[0]]:g} "
                    "in a row without an action. Pass reward_row='next' if it always comes a row "
                    "after its action, or reward_row='same' to add this one to the last step's."
                )
            values[extra - 1] += values[extra]
        return final, first

    def _find_ends(
        self, flags: dict[str, np.ndarray], last: np.ndarray, gaps: np.ndarray, load: LoadOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        log, options, where = self._log, self._options, self._log.sheets[0].where
        jumps = gaps[:-1] | self._find_jumps(last | gaps, flags)
        if list(flags) == ["terminated"]:  # The user has said what it means.
            flags["truncated"] = np.zeros_like(last)
        if not (options.episode_end or options.max_episode_steps) and not (
            last[:-1].any() or jumps.any() or any(values.any() for values in flags.values())
        ):
            raise ValueError(
                f"{where} is a single episode with no end: nothing marks one up to its last row, "
                f"{log.rows[self._rows[-1]]}. Name a column of ids with episode=, or of flags with "
                "terminated= or done=. If it is one episode, pass episode_end='truncated' or "
                "episode_end='terminated'."
            )
        numbered = options.episode or options.is_init
        signs = Signs(
            where=where,
            steps=len(last),
            flags=flags,
            names={role: log.names[role][0] for role in flags if log.names[role]},
            marked=last[:-1] if numbered else None,
            find_jumps=lambda: jumps | last[:-1],
            has_final_observations=True,
            one_episode=False,
            unread=[],
            locate=lambda step: log.locate(self._rows[step]).removeprefix(f"{where}, "),
        )
        return settle_ends(signs, load)

    def _find_jumps(self, last: np.ndarray, flags: dict[str, np.ndarray]) -> np.ndarray:
        """The steps whose next observation, if there are such, is not the following row's."""
        log, rows = self._log, self._rows
        jumps = np.zeros(len(rows) - 1, bool)
        if not log.names["next_observation"]:
            return jumps
        running = ~np.logical_or.reduce([last, *flags.values()])
        for key in self._observed:
            now, reached = log.arrays[key], log.arrays["next", *key]
            now, reached = now.reshape(len(now), -1), reached.reshape(len(now), -1)
            empty = _empty(reached)[rows]
            self._has_next &= ~empty.any(1)
            for row, place in np.argwhere(empty & running[:, None])[:1]:
                pairs = zip(log.observation_columns, log.names["next_observation"], strict=True)
                name = [name for column, name in pairs if column.key == key][place]
                self._refuse(rows[row], name, "which it may be only in an episode's last row.")
            for start, stop in spans(len(jumps), row_bytes([now])):
                seen, after = now[rows[start : stop + 1]], reached[rows[start:stop]]
                jumps[start:stop] |= compare_steps(seen, after, float(np.finfo(np.float32).eps))[0]
        lost = jumps & running[:-1]
        if is_out_of_order(int(lost.sum()), int(running.sum())) and not self._options.in_order:
            raise ValueError(
                f"{log.locate(rows[lost.argmax()])}: the next observation is not the following "
                f"row's observation, and so in {lost.sum():,} of {running.sum():,} rows. Name "
                "episode= and time= to sort them, or check the order of next_observation=. Pass "
                "in_order=True to end an episode at each such row."
            )
        return lost

    def _link(self, load: LoadOptions) -> None:
        """Settle what follows each episode's last step, and drop the steps where nothing does."""
        done, terminated = self._done, self._terminated
        open_ended = done & ~self._has_final
        self._own_next = open_ended & self._has_next
        # A terminal step needs no next observation, and keeps its own in that place.
        self._after = np.where(open_ended, self._rows, self._after)
        dropped = open_ended & ~(self._own_next | terminated)
        self._first = np.roll(done, 1)
        cut = np.append((dropped & ~self._first)[1:], False)
        self._cut_rewards = np.where(cut, np.roll(self._paid[REWARD], -1), np.float32(0))
        self._done, self._kept = done | cut, np.flatnonzero(~dropped)
        self._leave_out(load, "cut", self._rows[dropped & ~self._first])
        self._leave_out(load, "alone", self._rows[dropped & self._first])

    def transitions(self, scratch: Scratch) -> Leaves:
        """The transitions, without the numbers of their episodes. This uses the log's arrays up."""
        arrays, ends = self._log.arrays, self._kept[self._done[self._kept]]
        own, finals = self._own_next[ends], {}
        for key in self._observed:
            finals[key] = arrays[key][self._after[ends]]
            if own.any():
                finals[key][own] = arrays["next", *key][self._rows[ends[own]]]
        leaves = scratch.gather(self._chunks())
        arrays.clear()  # The next observations take the room that the log's own had.
        if leaves:
            leaves |= scratch.gather(self._next_observations(leaves))
            for key, values in finals.items():
                leaves["next", *key].numpy()[leaves[DONE][:, 0].numpy()] = values
        return leaves

    def _chunks(self) -> Chunks:
        log = self._log
        for start, stop in spans(len(self._kept), row_bytes(log.arrays.values())):
            steps = self._kept[start:stop]
            rows, done, terminated = self._rows[steps], self._done[steps], self._terminated[steps]
            arrays = {key: log.arrays[key].take(rows, 0) for key in (*self._observed, ACTION)}
            columns = {DONE: done, TERMINATED: terminated, TRUNCATED: done & ~terminated}
            columns |= {("next", *key): values[steps] for key, values in self._paid.items()}
            columns[IS_INIT] = self._first[steps]
            arrays |= {key: values[:, None] for key, values in columns.items()}
            arrays[CUT_REWARD] = self._cut_rewards[steps]
            yield "The table", {key: torch.from_numpy(values) for key, values in arrays.items()}

    def _next_observations(self, leaves: Leaves) -> Chunks:
        """Each row's is the following row's observation. Those of last rows are replaced later."""
        seen = {("next", *key): leaves[key].numpy() for key in self._observed}
        for start, stop in spans(len(self._kept), row_bytes(seen.values())):
            after = np.arange(start + 1, stop + 1)
            arrays = {key: values.take(after, 0, mode="clip") for key, values in seen.items()}
            yield "The table", {key: torch.from_numpy(values) for key, values in arrays.items()}
