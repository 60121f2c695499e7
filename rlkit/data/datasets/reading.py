"""The options of a load, and what the flags that people keep say about the ends of episodes."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rlkit.data.datasets import rows as _rows


def common_limit(lengths: Mapping[int, int]) -> int | None:
    """The length at which episodes seem to be cut off, given how many have each length.

    That is the longest, if several have it and chance does not explain so many.
    """
    longest = max(lengths, default=0)
    below = max((lengths.get(longest - gap, 0) for gap in (1, 2, 3)), default=0)
    count = lengths.get(longest, 0)
    enough = (count >= 2 and count == sum(lengths.values())) or count >= 4 + 3 * below
    return longest if longest > 1 and enough else None


@dataclass
class Reader:
    """The options of one load, and what it has met so far."""

    keys: Mapping[str, str]
    max_episode_steps: int | None
    check: bool
    scratch: _rows.Scratch
    episodes: int = 0
    unexplained: Counter[int] = field(default_factory=Counter)
    """The lengths of episodes whose only flag is one like "dones"."""
    done_name: str = ""
    doubts: dict[str, str] = field(default_factory=dict)
    """For each way in which the source may have been misread, the first case of it."""

    def report_doubts(self) -> None:
        """Warn once of each. Without `check`, that is left to an audit."""
        for message in self.doubts.values() if self.check else ():
            warnings.warn(message, stacklevel=4)

    def judge_dones(self, where: str) -> None:
        """Ends without a cause count as terminations, but not if they look like a time limit."""
        if not self.unexplained:
            return
        name, limit = self.done_name, common_limit(self.unexplained)
        problem = f"In {where}, {name!r} does not say whether an episode terminated or was cut off"
        way_out = f"or keys={{'terminated': {name!r}}} if there was none."
        if limit and self.check:
            raise ValueError(
                f"{problem}, and {self.unexplained[limit]} end after exactly {limit} steps. Pass "
                f"max_episode_steps={limit} if that was a time limit, {way_out}"
            )
        warnings.warn(
            f"{problem}, so they count as terminated. Pass max_episode_steps= if there was a "
            f"time limit, {way_out}",
            stacklevel=4,
        )


def settle_flags(
    flags: Mapping[str, np.ndarray], names: Mapping[str, str], steps: int, where: str
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows terminate, and which end an episode for any cause. The arguments are by role."""
    terminated, truncated, done = (
        flags.get(role, np.zeros(steps, bool)) for role in ("terminated", "truncated", "done")
    )
    if "terminated" not in flags:
        # "dones" is just a word for terminations, unless it covers the time limits too.
        terminated = done.copy() if (truncated & ~done).any() else done & ~truncated
    elif {"truncated", "done"} <= flags.keys() and (done != terminated).any():
        for row in np.flatnonzero(done != (terminated | truncated))[:1]:
            raise ValueError(
                f"{where} has {names['done']!r} that disagrees with {names['terminated']!r} and "
                f"{names['truncated']!r} at row {row}. Correct it, or leave one of them out."
            )
    done = done | terminated | truncated
    if "is_init" in flags:
        done[:-1] |= flags["is_init"][1:]
    return terminated, done


def at_limit(done: np.ndarray, limit: int) -> np.ndarray:
    """The rows at which a count of steps, restarted after each end, reaches `limit`."""
    late, start = np.zeros_like(done), 0
    for end in np.flatnonzero(done).tolist():
        late[start + limit - 1 : end + 1 : limit], start = True, end + 1
    return late


def doubt_time_limits(where: str, *, has_terminals: bool) -> None:
    """For a file in which nothing shows where an episode was cut off."""
    if not has_terminals:
        raise ValueError(
            f"{where} does not say where its episodes end: it has no flags, such as 'terminals' "
            "and 'timeouts', and no next observations. Name a flag with keys=, or pass "
            "max_episode_steps=."
        )
    warnings.warn(
        f"{where} has neither timeouts nor next observations, so an episode that hit a time limit "
        "cannot be told from the next one. If there was a limit, pass max_episode_steps=.",
        stacklevel=8,
    )
