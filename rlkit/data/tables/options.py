"""What a user says about a table."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from rlkit.data.datasets.ends import EpisodeEnd

_CHOICES = {
    "episode_scope": Literal["table", "file", "run"],
    "reward_row": Literal["same", "next"],
    "empty_reward": Literal["zero"],
    "decimal": Literal[".", ","],
}


@dataclass(kw_only=True)
class TableOptions:
    """The arguments of `load_table`, which are also the flags of `rlkit convert`."""

    observation: tuple[str, ...] = ()
    """The columns that the policy sees, by name or by a pattern such as 'sensor_*'."""
    action: tuple[str, ...] = ()
    """The columns that the policy sets."""
    reward: str | None = None
    """The column of rewards."""
    episode: tuple[str, ...] = ()
    """The columns that identify an episode."""
    episode_end: EpisodeEnd | None = None
    """Whether the task ended the episodes or they were cut off, if no flag says so."""
    time: tuple[str, ...] = ()
    """The column that orders an episode's rows, or a date's and a time's. Else the file's order."""
    max_gap: float | None = None
    """A longer step in time ends an episode. It is in seconds for dates."""
    terminated: str | None = None
    """A flag on the rows at which the task ended."""
    truncated: str | None = None
    """A flag on the rows at which an episode was cut off."""
    done: str | None = None
    """A flag on each episode's last row, whatever ended it."""
    is_init: str | None = None
    """A flag on each episode's first row."""
    max_episode_steps: int | None = None
    """The time limit, if the data does not mark it."""
    next_observation: tuple[str, ...] = ()
    """For each observation column, the one with its next value. Else the following row has it."""
    cost: str | None = None
    """The column of costs."""
    categories: tuple[str, ...] = ()
    """Columns whose values are labels, though they may look like numbers."""
    amounts: tuple[str, ...] = ()
    """Columns whose values are amounts, though they may all be whole."""
    episode_scope: Literal["table", "file", "run"] | None = None
    """How far an id holds: through all the files, in its own file, or until another id comes."""
    in_order: bool = False
    """Take an episode's rows in the file's order, even if other columns speak against it."""
    reward_row: Literal["same", "next"] | None = None
    """Whether a reward stands in the row of its action, or in the row after it."""
    empty_reward: Literal["zero"] | None = None
    """What an empty reward or cost beside an action stands for. By default it is an error."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the numbers do not show it."""
    date_format: str | None = None
    """How dates are spelled, in the codes of strftime, if they do not show it."""
    time_zone: str | None = None
    """Where the clock of the time column stood, such as Europe/Berlin, if it changes."""
    encoding: str = "utf-8"
    """The encoding of a text file, such as cp1252 or utf-16."""

    def __post_init__(self) -> None:
        for each in fields(TableOptions):
            if each.default == ():  # One name stands for a list of one.
                value = getattr(self, each.name)
                names = () if value is None else [value] if isinstance(value, str | int) else value
                setattr(self, each.name, tuple(map(str, names)))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise ValueError(f"{name} must be one of {get_args(choices)}, but got {value!r}.")

    def names(self, role: str) -> tuple[str, ...]:
        """The names and patterns that were given for a role."""
        value = getattr(self, role)
        return value if isinstance(value, tuple) else () if value is None else (str(value),)
