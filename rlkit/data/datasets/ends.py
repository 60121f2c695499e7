"""Where the episodes of a source end, and why. What a source cannot tell is asked, not guessed."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlkit._numbers import whole
from rlkit.data.datasets.rows import Scratch

EpisodeEnd = Literal["terminated", "truncated"]
LEFT_OUT = {
    "title": "above the header",
    "empty": "empty or a repeat of the header",
    "cut": "last in a cut episode with no next observation (the reward counts in the return)",
    "final": "as steps, since they hold just the final observation",
    "alone": "alone in a cut episode with no next observation",
    "late": "after the episode has terminated",
}
_ROUNDING = 0.01  # Of a typical step. A gap this small is no jump, but rounding in a stored value.
_FEW_STAYS = 8  # Fewer terminal rows may follow another by chance.
_ASK = (
    "Pass episode_end='terminated' if the task ended them, or episode_end='truncated' if they "
    "were cut off"
)


@dataclass
class LoadOptions:
    """The arguments of `load_dataset`, checked."""

    keys: Mapping[str, str] = field(default_factory=dict)
    max_episode_steps: int | None = None
    episode_end: EpisodeEnd | None = None
    check: bool = True
    scratch: Scratch = field(default_factory=Scratch)
    for_audit: bool = False
    """Take flags at their word and ask nothing, since an audit is there to judge them."""
    left_out: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the sources that gave no transition."""
    notes: list[str] = field(default_factory=list)
    """What a user should check, since it is too weak a sign for a refusal."""

    def __post_init__(self) -> None:
        keys = self.keys
        if not isinstance(keys, Mapping) or {*map(type, [*keys, *keys.values()])} - {str}:
            raise TypeError(f"keys maps roles to names, as in {{'action': 'a'}}, but got {keys!r}.")
        if self.max_episode_steps is not None:
            self.max_episode_steps = whole("max_episode_steps", self.max_episode_steps)
        if self.episode_end not in (None, "terminated", "truncated"):
            raise ValueError(
                f'episode_end must be "terminated" or "truncated", but got {self.episode_end!r}.'
            )

    def leave_out(self, where: str, why: str, rows: list[int]) -> None:
        """Note rows that give no transition, for one of the reasons in `LEFT_OUT`."""
        if rows:
            self.left_out.append({"where": where, "why": why, "rows": rows})


@dataclass
class Signs:
    """All that a source shows of its episodes."""

    where: str
    steps: int
    flags: Mapping[str, np.ndarray]
    """Those of "terminated", "truncated" and "done" that it has."""
    names: Mapping[str, str]
    """The source's own name for each role."""
    marked: np.ndarray | None
    """For all rows but the last, whether an id or a start follows. None if there are neither."""
    find_jumps: Callable[[], np.ndarray] | None
    """The same for jumps, if the source has next observations. It reads them all."""
    has_final_observations: bool
    one_episode: bool
    unread: list[str]
    """Entries that may stand for terminations, but are not read as such."""
    locate: Callable[[int], str] = "row {}".format


def settle_ends(signs: Signs, options: LoadOptions) -> tuple[np.ndarray, np.ndarray]:
    """Which rows terminate an episode, and which end one for any cause."""
    flags, limit = signs.flags, options.max_episode_steps
    terminated, flagged = _read_flags(signs)
    done = flagged.copy()
    if signs.marked is not None:
        done[:-1] |= signs.marked
    if signs.one_episode and (done[:-1].any() or signs.steps > (limit or signs.steps)):
        row = done.argmax() if done[:-1].any() else (limit or 0) - 1
        raise ValueError(
            f"{signs.where} has {signs.steps} steps, but its flags or max_episode_steps end it at "
            f"row {row}. Split it there."
        )
    done[-1] = True
    unexplained = done & ~flagged
    numbered = signs.one_episode or signs.marked is not None
    if signs.find_jumps and (options.check or not (numbered or "truncated" in flags)):
        jumps = signs.find_jumps()
        if not numbered:  # Within an episode that has an id, a jump is a gap in the log.
            unexplained[:-1] |= jumps & ~done[:-1]
        done[:-1] |= jumps
    timed_out = _at_limit(done, limit) if limit else np.zeros_like(done)
    done |= timed_out
    if "truncated" not in flags:  # Such files often flag a time limit as terminal.
        terminated &= ~timed_out
    unexplained &= ~timed_out

    if options.episode_end is None:
        if not (options.for_audit or "terminated" in options.keys):
            _refuse_if_unclear(signs, options, terminated, done, unexplained)
    elif not flags.keys() & {"terminated", "done"}:
        terminated = unexplained & (options.episode_end == "terminated")
    elif len(flags) == 1:
        terminated &= options.episode_end == "terminated"
    return terminated, done


def settle_goal_flags(signs: Signs, options: LoadOptions) -> np.ndarray:
    """Mend terminals that mark each step at a goal while the episode goes on, as in D4RL's antmaze.

    It returns the rows that come after their episode has terminated.
    """
    flags, late = signs.flags, np.zeros(signs.steps, bool)
    if not {"terminated", "truncated"} <= flags.keys() or "terminated" in options.keys:
        return late
    at_goal, ends = flags["terminated"], np.append(flags["truncated"][:-1], True)
    if signs.marked is not None:
        ends[:-1] |= signs.marked
    stays = at_goal[:-1] & at_goal[1:] & ~ends[:-1]
    if not flags["truncated"].any() or stays.sum() < max(_FEW_STAYS, 0.8 * at_goal.sum()):
        return late
    if options.for_audit or (signs.find_jumps and signs.find_jumps()[stays].mean() > 0.5):
        return late
    if options.episode_end is None:
        raise ValueError(
            f"In {signs.where}, {stays.sum():,} of {at_goal.sum():,} rows with "
            f"{signs.names['terminated']!r} are followed by another, as if it marked each step at "
            "a goal. Pass episode_end='terminated' to end an episode at the first, and leave out "
            "its rest, or episode_end='truncated' to go on to its timeout. If each does end an "
            f"episode, pass keys={{'terminated': {signs.names['terminated']!r}}}."
        )
    if options.episode_end == "terminated":
        earlier = at_goal.cumsum() - at_goal
        late = earlier > np.maximum.accumulate(earlier * np.roll(ends, 1))
    terminated = at_goal & ~late & (options.episode_end == "terminated")
    signs.flags = {"terminated": terminated, "truncated": flags["truncated"] | late}
    return late


def _read_flags(signs: Signs) -> tuple[np.ndarray, np.ndarray]:
    flags, names = signs.flags, signs.names
    terminated, truncated, done = (
        flags.get(role, np.zeros(signs.steps, bool)) for role in ("terminated", "truncated", "done")
    )
    if "terminated" not in flags:
        # "dones" is just a word for terminations, unless it covers the time limits too.
        terminated = done.copy() if (truncated & ~done).any() else done & ~truncated
    elif len(flags) == 3 and (done != terminated).any():
        for row in np.flatnonzero(done != (terminated | truncated))[:1]:
            raise ValueError(
                f"{signs.where} has {names['done']!r} that disagrees with {names['terminated']!r} "
                f"and {names['truncated']!r} at {signs.locate(row)}. Correct it, or leave one "
                "of them out."
            )
    return terminated, done | terminated | truncated


def _at_limit(done: np.ndarray, limit: int) -> np.ndarray:
    """The rows at which a count of steps, restarted after each end, reaches `limit`."""
    late, start = np.zeros_like(done), 0
    for end in np.flatnonzero(done).tolist():
        late[start + limit - 1 : end + 1 : limit], start = True, end + 1
    return late


def _refuse_if_unclear(
    signs: Signs,
    options: LoadOptions,
    terminated: np.ndarray,
    done: np.ndarray,
    unexplained: np.ndarray,
) -> None:
    """Raise if some end could be a termination as well as a cut, or if cuts cannot be seen."""
    where, roles, limit = signs.where, signs.flags.keys(), options.max_episode_steps
    sees_cuts = limit or signs.marked is not None or signs.has_final_observations
    if not roles & {"terminated", "done"}:
        if signs.unread and options.check:
            name = signs.unread[0]
            raise ValueError(
                f"{where} has no flag that rlkit reads as terminations. If {name!r} is 1 on "
                f"terminal steps, pass keys={{'terminated': {name!r}}}. If it is 0 on them, invert "
                "it first. If no episode terminates, pass episode_end='truncated'."
            )
        if unexplained[:-1].any() or (not (roles or sees_cuts) and signs.one_episode):
            raise ValueError(
                f"{where} does not say whether an episode terminated or was cut off: no flag "
                f"explains the end at {signs.locate(int(unexplained.argmax()))}. {_ASK}."
            )
        if not (roles or sees_cuts):
            raise ValueError(
                f"{where} does not say where its episodes end: it has no flags, such as "
                "'terminals' and 'timeouts', and no next observations. Name a flag with keys=, or "
                "pass max_episode_steps=, or episode_end= if it is one episode."
            )
    elif len(roles) == 1 and not limit:
        (role,) = roles
        ends = np.flatnonzero(done)
        lengths = Counter(np.diff(ends, prepend=-1)[terminated[ends]].tolist())
        usual = common_limit(lengths)
        if (role == "done" and lengths) or (usual and options.check):
            alike = f", and {lengths[usual]} end after exactly {usual} steps" if usual else ""
            raise ValueError(
                f"In {where}, {signs.names[role]!r} does not say whether an episode terminated or "
                f"was cut off{alike}. {_ASK}, or max_episode_steps={usual or ''} if there was a "
                "time limit."
            )
        if role == "terminated" and not (sees_cuts or signs.one_episode):
            raise ValueError(
                f"{where} has neither timeouts nor next observations, so an episode that hit a "
                "time limit cannot be told from the next one. Pass max_episode_steps= if there "
                "was a limit, or episode_end='terminated' if there was none."
            )


def common_limit(lengths: Mapping[int, int]) -> int | None:
    """The length at which episodes seem to be cut off, given how many have each length.

    That is the longest, if all have it, or far more than have the lengths just below it.
    """
    longest = max(lengths, default=0)
    below = max(lengths.get(longest - gap, 0) for gap in (1, 2, 3))
    count = lengths.get(longest, 0)
    enough = (count >= 2 and count == sum(lengths.values())) or count >= 4 + 3 * below
    return longest if longest > 1 and enough else None


def compare_steps(
    now: np.ndarray, reached: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows do not lead to the following row, and which do so only up to rounding.

    `now` is `[rows + 1, width]` observations, and `reached` `[rows, width]` next observations.
    `precision` is the relative error of the coarser of the dtypes that they were stored in.
    """
    jumps, rounded = np.zeros((2, len(reached)), bool)
    rows = np.flatnonzero((reached != now[1:]).any(1))
    if reached.dtype.kind != "f" or now.dtype.kind != "f" or not len(rows):
        jumps[rows] = True
        return jumps, rounded
    one, other = reached[rows], now[rows + 1]
    with np.errstate(invalid="ignore", over="ignore"):
        moves = np.abs(reached[:1024] - now[:-1][:1024])
        typical = np.nan_to_num(moves, posinf=0).mean(0)
        exact = (one == one.round()) & (other == other.round())  # Counts and ids are not rounded.
        tolerance = np.where(exact, 0, _ROUNDING * typical)
        tolerance = tolerance + precision * np.fmin(np.abs(one), np.abs(other))
        gaps = np.abs(one - other)
    jumps[rows] = (gaps > tolerance).any(1)  # A NaN is neither: it is reported as what it is.
    rounded[rows] = (gaps <= tolerance).all(1)
    return jumps, rounded
