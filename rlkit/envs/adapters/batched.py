"""Stepping a simulator that holds its whole batch as tensors, in whichever way it resets."""

import copy
import warnings
from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rlkit._keys import ASIDE, KeyPath
from rlkit._tensordicts import Leaves
from rlkit._timing import timed
from rlkit.envs.layout import DONE, TERMINATED, TRUNCATED, EnvSpecs
from rlkit.envs.state import merge
from rlkit.envs.tensors import CheckedStepper
from rlkit.specs import Unbounded

FIRST_RETURN: KeyPath = (ASIDE, "first_return")
"""Where all envs are reset in rounds, the return of each one's first episode in this round."""

_GOAL: KeyPath = ("achieved_goal",)  # Hindsight reads it on terminated steps too.
_NO_FINAL, _ENDED, _RUNNING = ("<no final>",), ("<ended>",), ("<running>",)
_USERS: "WeakValueDictionary[int, BatchedStepper]" = WeakValueDictionary()  # by simulator


class Driver(ABC):
    """Calls a foreign simulator. What it returns fits `specs`, and is the caller's to keep.

    Attributes:
        simulator: The foreign object.
        autoreset: Whether `step` resets the envs that end.
        final_key: Where it then reports their last observations. Without one, they are lost.
        resets_rows: Whether `reset_rows` can be used.
        shared: Whether other envs use the simulator too, and it is never closed.
        pending_seed: A seed that waits for the next reset of all envs.
        info_keys: The entries of the last info that lacked `final_key`.
    """

    simulator: Any
    name: str
    specs: EnvSpecs
    num_envs: int
    device: torch.device
    time_limit: int | None
    autoreset = shared = False
    final_key: str | None = None
    resets_rows = True
    pending_seed: int | None = None
    info_keys: tuple[str, ...] = ()

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the episodes from the next reset of all envs on."""

    @abstractmethod
    def reset(self, options: Any = None) -> Leaves:
        """Reset all envs, and return the observations."""

    @abstractmethod
    def reset_rows(self, rows: Tensor) -> Leaves:
        """Reset the envs with these indices. Only their rows of the observations count."""

    @abstractmethod
    def step(self, actions: Leaves) -> tuple[Leaves, Leaves | None]:
        """The outcome without `done`, and any final observations, which need not be copies."""

    @property
    def saves(self) -> bool:
        """Whether the simulator declares its state. A module's `state_dict` says nothing."""
        method = getattr(type(self.simulator), "state_dict", None)
        return not self.shared and method not in (None, torch.nn.Module.state_dict)


class BatchedStepper(CheckedStepper):
    """Makes a reset that the simulator has made by itself look like one on request.

    A simulator that loses final observations must never reach its time limit, so its episodes are
    truncated one step before. If it cannot reset single envs, all are reset then, in `rounds`.

    Attributes:
        fresh: The simulator's latest observations.
        kept: For each env, whether the simulator has `restarted` it since it was last reset, its
            `age`, and in rounds its `first_return` and whether that is still `counting`.
        clock: The steps since all envs were reset.
    """

    def __init__(self, driver: Driver) -> None:
        specs, lossy = driver.specs, driver.autoreset and not driver.final_key
        self.horizon = driver.time_limit - 1 if lossy and driver.time_limit else None
        self.rounds = bool(self.horizon) and not driver.resets_rows
        if self.rounds:
            specs = specs.replace(observation=specs.observation.set(FIRST_RETURN, Unbounded(1)))
        super().__init__(driver.name, specs, torch.Size([driver.num_envs]), driver.device)
        for fault in (_NO_FINAL, _ENDED, _RUNNING):
            self.sound[fault] = torch.ones((), dtype=torch.bool, device=self.device)
        self.driver, self.clock, self.is_scoring = driver, 0, False
        self.fresh: Leaves = {}
        self.kept: dict[str, Tensor] = {}
        self.polled: tuple[Tensor, torch.cuda.Event] | None = None
        self._take_over()  # The driver has reset it to see its observations.

    @property
    def always_resets(self) -> bool:
        return self.device.type != "cpu"

    @timed("simulator")
    def reset(self, mask: Tensor | None, options: Any = None) -> Leaves:
        if mask is None:
            self._take_over()
            observed = self._reset_all(options)
        elif options is not None:
            raise ValueError(f"{self.name} takes options only at a reset of all its envs.")
        else:
            observed = self._reset_some(mask)
        self.current.update(observed)
        self._check_reset(observed, mask)
        return observed

    def _reset_all(self, options: Any = None) -> Leaves:
        self.fresh, self.clock = self._here(self.driver.reset(options)), 0
        none = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        self.kept = {"restarted": none, "age": none.long()}
        if self.rounds:
            self.kept |= {"first_return": none.float(), "counting": ~none}
        return self.fresh | self._reported()

    def _reset_some(self, mask: Tensor) -> Leaves:
        kept, observed = self.kept, {path: self.current[path] for path in self.flat.observed}
        running = mask
        if self.driver.autoreset:
            running, kept["restarted"] = mask & ~kept["restarted"], kept["restarted"] & ~mask
            observed |= merge(mask, self.fresh | self._reported(), observed)
        if not self.driver.resets_rows:
            self._require(_RUNNING, ~running)
        elif len(rows := running.nonzero().squeeze(-1)):  # The one wait for the device.
            fresh = self._here(self.driver.reset_rows(rows.to(self.driver.device)))
            observed = merge(running, fresh, observed)
            kept["age"] = kept["age"].masked_fill(running, 0)
        return observed

    @timed("simulator")
    def step(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        driver = self.driver
        actions = {path: value.to(driver.device) for path, value in self._actions(row).items()}
        if driver.autoreset and mask is None:
            self._require(_ENDED, ~self.kept["restarted"])
        outcome, final = driver.step(actions)
        outcome = self._here(outcome)
        outcome[DONE] = outcome[TERMINATED] | outcome[TRUNCATED]
        self.kept["age"] = self.kept["age"] + 1
        if driver.autoreset:
            self._undo_resets(outcome, final, mask)
        if self.horizon:
            self._end_early(outcome, self.horizon)
        outcome = {path: outcome[path] for path in self.flat.outcome}
        self.remember(outcome)
        self._check_step(outcome, mask)
        return outcome

    def _undo_resets(self, outcome: Leaves, final: Leaves | None, mask: Tensor | None) -> None:
        """Put the first observations of new episodes aside, and the last of the old in place."""
        done, kept = outcome[DONE].squeeze(-1), self.kept
        self.fresh = {path: outcome[path] for path in self.fresh}
        if final is None:
            # A terminated step does not bootstrap, and nothing learns from an evaluation.
            always = self.driver.final_key or _GOAL in self.fresh
            needed = done if always else done & ~outcome[TERMINATED].squeeze(-1)
            if not self.is_scoring:
                self._require(_NO_FINAL, ~(needed if mask is None else needed & mask))
            final = {path: self.current[path] for path in self.fresh}
        outcome.update(merge(done, self._here(final), self.fresh))
        kept["restarted"], kept["age"] = kept["restarted"] | done, kept["age"].masked_fill(done, 0)

    def _end_early(self, outcome: Leaves, horizon: int) -> None:
        """Truncate the episodes whose next step would be the simulator's time-out."""
        kept, self.clock = self.kept, self.clock + 1
        if self.rounds:
            reward = outcome["reward",].squeeze(-1)
            kept["first_return"] = kept["first_return"] + reward * kept["counting"]
            kept["counting"] = kept["counting"] & ~outcome[DONE].squeeze(-1)
            outcome.update(self._reported())
        if self.is_scoring and (kept["age"] > horizon).any():
            warnings.warn(
                f"An episode of {self.name} has run past its time_limit of {horizon + 1}, so "
                "training sees only the start of each. Give the step on which episodes time out.",
                stacklevel=1,
            )
        if self.is_scoring or (self.rounds and self.clock < horizon):
            return
        if self.rounds:
            self._reset_all()
            self.kept["restarted"] = late = self.all_rows()
        else:
            late = kept["age"] >= horizon
        for flag in (TRUNCATED, DONE):
            outcome[flag] = outcome[flag] | late.unsqueeze(-1)

    def _reported(self) -> Leaves:
        return {FIRST_RETURN: self.kept["first_return"].unsqueeze(-1)} if self.rounds else {}

    def _here(self, leaves: Leaves) -> Leaves:
        if self.device == self.driver.device:
            return leaves
        return {path: value.to(self.device) for path, value in leaves.items()}

    def _take_over(self) -> None:
        """End the episodes of any other env that has been using the same simulator."""
        other = _USERS.get(id(self.driver.simulator), self)
        if other is not self:
            other.lose_episodes(f"another env, such as an evaluation's, has reset {self.name}")
            other.status.driver = None
        _USERS[id(self.driver.simulator)] = self

    def _require(self, fault: KeyPath, sound: Tensor) -> None:
        if not self._note(fault, sound):
            raise self._fault(fault, self.locate(~sound))

    def _fault(self, path: KeyPath, where: str = "") -> Exception:
        driver, name = self.driver, self.name
        if path == _ENDED:
            return RuntimeError(
                f"Some envs of {name} have ended. Reset them before the next step, or use "
                "step_and_maybe_reset."
            )
        if path == _RUNNING:
            return ValueError(
                f"An episode of {name} was to be cut short, as by --max-episode-steps, but the "
                "simulator cannot reset single envs. Give TensorVectorEnv reset_rows=, or set "
                "the limit in the simulator and name it as time_limit=."
            )
        if path != _NO_FINAL:
            return super()._fault(path)
        if driver.final_key:
            return KeyError(
                f"{name} ended an episode{where} without {driver.final_key!r} in its info, which "
                f"has {list(driver.info_keys)}. Have it report final observations, or correct "
                "final_key."
            )
        if _GOAL in self.fresh:
            return ValueError(
                f"{name} ended an episode{where} and lost the goal that it had achieved. Name the "
                "entry of info that has the final observation, as final_key=."
            )
        limit = f", before the time_limit of {driver.time_limit}" if driver.time_limit else ""
        return ValueError(
            f"{name} timed out{where}{limit}, and lost the final observation, which that step "
            "needs to be learned from. If every episode times out on that step, give it to "
            "TensorVectorEnv as time_limit=. If reset() staggers the envs' clocks, turn that off. "
            "Or report the observations from before the reset in the info, as final_key=."
        )

    def poll_faults(self) -> None:
        """On a GPU, read flags that were sent off earlier, if they have arrived."""
        if self.device.type != "cuda":
            self.raise_faults()
        elif self.polled is None or self.polled[1].query():
            if self.polled and not self.polled[0]:
                self.polled = None
                self.raise_faults()
            self.polled = self._all_sound().to("cpu", non_blocking=True), torch.cuda.Event()
            self.polled[1].record(torch.cuda.current_stream(self.device))

    def scoring(self, on: bool) -> None:
        self.is_scoring = on

    def attribute(self, name: str) -> Any:
        return getattr(self.driver.simulator, name)

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        return int(self.kept["age"][row]) or None

    def move(self, device: torch.device) -> None:
        super().move(device)
        self.fresh = {path: value.to(device) for path, value in self.fresh.items()}
        self.kept = {name: value.to(device) for name, value in self.kept.items()}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.driver.saves and self.started:
            own = {"fresh": list(self.fresh.values()), "kept": self.kept, "clock": self.clock}
            own |= {"seed": self.driver.pending_seed}
            state |= copy.deepcopy(own | {"simulator": self.driver.simulator.state_dict()})
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.driver.saves and "simulator" in state:
            self._take_over()
            self.driver.simulator.load_state_dict(copy.deepcopy(state["simulator"]))
            self.fresh = dict(zip(self.driver.specs.flat.observed, state["fresh"], strict=True))
            self.kept, self.clock = state["kept"], state["clock"]
            self.driver.pending_seed = state["seed"]  # Its own would repeat the first episodes.
            self.move(self.device)
        elif self.current:
            why = "is shared" if self.driver.shared else "has no state_dict() and load_state_dict()"
            self.lose_episodes(f"the simulator {self.name} {why}")
            # Its first seed would repeat the first episodes.
            self.driver.seed(int(torch.randint(2**31, (), generator=self.random.rng)))
