"""The options of one load, which every kind of source shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rlkit._numbers import whole
from rlkit.data.datasets.rows import Scratch

EpisodeEnd = Literal["terminated", "truncated"]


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

    def __post_init__(self) -> None:
        keys = self.keys
        if not isinstance(keys, Mapping) or {type(n) for pair in keys.items() for n in pair} - {
            str
        }:
            raise TypeError(f"keys maps roles to names, as in {{'action': 'a'}}, but got {keys!r}.")
        if self.max_episode_steps is not None:
            self.max_episode_steps = whole("max_episode_steps", self.max_episode_steps)
        if self.episode_end not in (None, "terminated", "truncated"):
            raise ValueError(
                f'episode_end must be "terminated" or "truncated", but got {self.episode_end!r}.'
            )
