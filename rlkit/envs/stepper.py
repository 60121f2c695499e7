"""The one protocol by which envs are driven.

An env's own names belong to its author, so its machinery is an object apart: its stepper. That
exchanges flat dicts of tensors, and never changes a tensor that it has returned.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._devices import send
from rlkit._tensordicts import Leaves, build
from rlkit.envs.contract import at_step, conform
from rlkit.envs.layout import IS_INIT, EnvSpecs
from rlkit.envs.random_actions import RandomActions
from rlkit.envs.state import restore_generator
from rlkit.envs.transforms.base import Transform

Placed = list[tuple[Transform, EnvSpecs]]
"""Transforms from the simulator outwards, each with the specs that it receives."""


@dataclass
class Status:
    """What an env shares with every env that is wrapped around it."""

    driver: int | None = None
    """The id of the runner that last stepped it, if nothing else has used it since."""
    lost: str | None = None
    """Why the last load could not continue the episodes, until new ones start."""
    closed: bool = False

    _graph_opaque = True


class Stepper(ABC):
    """Resets and steps a batch of envs.

    Attributes:
        name: What errors call the env.
        current: The observations, `is_init` and the members' flags. It is only ever changed in
            place, since a collector's graphs watch it.
        hides_transforms: Whether its transforms are part of the task, and stay out of a policy.
        saves_itself: Whether the env's author has taken over its `get_extra_state`.
    """

    def __init__(
        self, name: str, specs: EnvSpecs, batch_size: torch.Size, device: torch.device
    ) -> None:
        self.name, self.specs, self.flat = name, specs, specs.flat
        self.batch_size, self.device = batch_size, device
        self.current: Leaves = {}
        self.status = Status()
        self.random = RandomActions(specs.flat, batch_size)
        self.hides_transforms = self.saves_itself = False

    @abstractmethod
    def reset(self, mask: Tensor | None, options: Any = None) -> Leaves:
        """Reset the rows in `mask[*batch]`, or all, and return the observations of every row."""

    @abstractmethod
    def step(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        """Take the actions in `row` and return all that belongs under `"next"`.

        With a `mask`, the other rows have ended and await a reset: their outcome is arbitrary.
        """

    def run_actions(self, actions: Leaves, stop_at_end: bool) -> Leaves | None:
        """The `[*batch, time]` transitions of `[time, *batch]` valid actions, or None.

        It is for steppers that can do far better than `step` when no policy has to see each step.
        """
        return None

    def raise_faults(self) -> None:  # noqa: B027
        """Raise for any wrong value that was noted, in a graph or on a GPU, since the last call."""

    def poll_faults(self) -> None:
        """As `raise_faults`, but may leave a fault to a later call rather than wait for a GPU."""
        self.raise_faults()

    def any_ended(self, done: Tensor) -> bool:
        """Whether any of the flags is set that a step has given, through whatever transforms."""
        # On a few flags, `any` takes ten times as long as a search of their bytes.
        return bool(done.item()) if done.numel() == 1 else 1 in done.numpy(force=True).tobytes()

    @property
    def always_resets(self) -> bool:
        """Whether a reset by mask should follow every step, since reading `done` would wait."""
        return False

    @property
    def native(self) -> bool:
        """Whether all state is registered, so that steps and resets can be traced."""
        return False

    def undeclared(self) -> list[str]:
        """The classes that keep this env out of a graph only for lack of `native = True`."""
        return []

    # `step(row)` equals `from_source(source.step(to_source(row)))`, which lets a collector compile
    # what lies on either side of a simulator.

    @property
    def source(self) -> "Stepper":
        """What takes the actions once they have passed the transforms."""
        return self

    def to_source(self, row: Leaves) -> Leaves:
        """The actions as the source takes them."""
        return row

    def from_source(self, outcome: Leaves) -> Leaves:
        """A step of the source as the policy sees it."""
        return outcome

    def before_source(self) -> list[object]:
        """All that `to_source` can read or change."""
        return []

    def after_source(self) -> list[object]:
        """All that `from_source` can read or change."""
        return []

    @property
    def base(self) -> "Stepper":
        """The stepper under all transforms. Unlike the source, it is under a frame skip too."""
        return self

    def transforms(self) -> Placed:
        """The transforms between the simulator and the policy. Of a batch, its first member's."""
        return []

    def members_agree(self) -> bool:
        """Whether the members of a batch all have the same transforms."""
        return True

    def scoring(self, on: bool) -> None:  # noqa: B027
        """Pass the start and the end of `scoring` on to the members of a batch."""

    def attribute(self, name: str) -> Any:
        """An attribute of what is simulated."""
        raise AttributeError(f"{self.name} has no attribute {name!r}.")

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        """The steps of the episode in one row, if they are counted."""
        return None

    def locate(self, wrong: Tensor) -> str:
        """Where the first of the `wrong` elements came from, in words."""
        row = tuple(wrong.nonzero()[0, : len(self.batch_size)].tolist())
        env = f" in env {row[0] if len(row) == 1 else row}" if row else ""
        return env + at_step(self.episode_step(row))

    @property
    def started(self) -> bool:
        """Whether episodes are running."""
        return bool(self.current) and not self.status.lost

    def root(self) -> Leaves:
        """The current observations and `is_init`."""
        return {path: self.current[path] for path in self.flat.root}

    def remember(self, outcome: Leaves) -> None:
        """Make the outcome of a step current."""
        current = self.current
        for path in self.flat.observed:
            current[path] = outcome[path]
        for group in self.specs.done_groups:
            current.update({path: outcome[path] for path in group.flags})

    def build(self, leaves: Leaves) -> TensorDict:
        """The TensorDict of one step's leaves."""
        return build(leaves, self.batch_size, self.flat.groups, self.device)

    def all_rows(self) -> Tensor:
        """A mask that is true for every env."""
        return torch.ones(self.batch_size, dtype=torch.bool, device=self.device)

    def move(self, device: torch.device) -> None:
        """Deliver to `device` from now on."""
        self.device = device
        self.current.update({path: send(value, device) for path, value in self.current.items()})

    def state_dict(self) -> dict[str, Any]:
        """Its part of the env's extra state."""
        current = self.current if self.started else {}
        now = [[list(path), value.clone()] for path, value in current.items()]
        return {"now": now, "action_rng": self.random.rng.get_state()}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `load_state_dict` would, and change nothing."""
        self._saved_current(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        saved = self._saved_current(state)
        self.current.clear()
        self.current.update({p: send(value, self.device).clone() for p, value in saved.items()})
        restore_generator(self.random.rng, state["action_rng"])
        self.status.driver = self.status.lost = None

    def _saved_current(self, state: dict[str, Any]) -> Leaves:
        saved, observed = {tuple(path): value for path, value in state["now"]}, self.flat.observed
        if saved:
            # A release may have given `info` other dtypes, and may not have looked for a mask.
            saved |= {p: saved[p].to(observed[p].dtype) for p in saved.keys() & observed}
            optional = {*self.flat.derived, *self.flat.masks, IS_INIT}
            conform("the saved env", saved, observed, optional, self.batch_size, self.device)
        return saved

    def lose_episodes(self, why: str | None) -> None:
        """Give up the loaded episodes, if there is a reason to."""
        if why and self.current:
            self.current.clear()
            self.status.lost = why
