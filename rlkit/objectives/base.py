"""What every loss shares."""

import warnings
from collections.abc import Callable
from itertools import takewhile

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Keyed, Path, show, to_path
from rlkit._tensordicts import unchecked
from rlkit.modules import ConvNet
from rlkit.modules.recurrent import Recurrent
from rlkit.modules.schedulable import Schedulable

_UPDATER_DUE = 100  # Updates after which targets that nothing moves are surely a mistake.


class LossModule(Keyed, Schedulable):
    """The base of all losses: `loss(batch)` returns a TensorDict and leaves `batch` alone.

    Entries whose names start with "loss" are the terms to minimise, by one backward pass on their
    sum. The rest are detached. Call `advance()` after each update, as the `Learner` does.

    Attributes:
        updates: How many times `advance` was called. It is saved in the `state_dict`.
        phase: Which terms `forward` computes now. Most losses have only the phase "all".
    """

    # `forward` never reads the counter, so a graph need not be retraced when it changes.
    _graph_ignore = ("updates", "_has_updater")
    _has_updater = False

    def __init__(self) -> None:
        super().__init__()
        self.updates = 0
        self.phase = "all"

    def advance(self) -> None:
        """Count one update, and set the phase of the next."""
        self._count(self.updates + 1)
        if self.updates == _UPDATER_DUE and not self._has_updater and self.target_pairs():
            warnings.warn(
                f"This {type(self).__name__} has target networks, but no SoftUpdate or HardUpdate "
                "was built on it. Unless you move them yourself, they keep their first weights: "
                "pass target_updater=SoftUpdate(loss) to the Learner.",
                stacklevel=2,
            )

    def updates_in_phase(self, most: int) -> int:
        """How many updates from now on, up to `most`, have the present phase."""
        later = (self._phase_at(self.updates + ahead) for ahead in range(1, most))
        return 1 + sum(1 for _ in takewhile(lambda phase: phase == self.phase, later))

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a target, with that target. Target updaters work on these."""
        return []

    @property
    def moves_targets(self) -> bool:
        """Whether target updaters act in the present phase."""
        return True

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self._count(int(state))

    def _phase_at(self, updates: int) -> str:
        """The phase of the update that follows this many."""
        return "all"

    def _count(self, updates: int) -> None:
        # nn.Module's own assignment is slow for something that runs on every update.
        vars(self).update(updates=updates, phase=self._phase_at(updates))


def outputs(**entries: Tensor) -> TensorDict:
    """The result of a loss, with all but the terms to minimise detached."""
    content = {k: v if k.startswith("loss") else v.detach() for k, v in entries.items()}
    return unchecked(content, torch.Size())


def checked(role: str, module: nn.Module) -> nn.Module:
    """`module`, unless it is no module or cannot be trained yet."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"The {role} must be a TensorDict module, but got {type(module).__name__}.")
    if isinstance(module, nn.Sequential | ConvNet) or "in_features" in vars(module):
        raise TypeError(
            f"The {role} must take a TensorDict, but this {type(module).__name__} takes tensors. "
            "Wrap it in an actor or a ValueOperator."
        )
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"The {role} has the uninitialised lazy parameter {name!r}. "
                "Call it once on a sample, such as env.fake_tensordict(), before building the loss."
            )
    return module


def check_memories(policy: nn.Module, loss: nn.Module) -> None:
    """Refuse a recurrent module that would read the state that another in `policy` stores."""
    writers: dict[Path, nn.Module] = {}
    parts = [part for name, part in loss.named_children() if not name.startswith("target_")]
    for root in policy, *parts:
        for module in root.modules():
            for key in map(to_path, module.out_keys[1:] if isinstance(module, Recurrent) else ()):
                if root is policy:
                    writers.setdefault(key, module)
                if writers.get(key, module) is not module:
                    raise ValueError(
                        f"Two recurrent modules keep their state at {show(key[1:])}, so one would "
                        "start from the other's. Give each its own state_key, or share one module."
                    )


_DISTANCES: dict[str, Callable[[Tensor], Tensor]] = {
    "l2": torch.square,
    "l1": torch.abs,
    "smooth_l1": lambda error: F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none"),
}


def distance_name(name: str) -> str:
    """`name`, unless `distance` does not know it."""
    if name not in _DISTANCES:
        raise ValueError(f"The loss function must be one of {list(_DISTANCES)}, but got {name!r}.")
    return name


def distance(error: Tensor, name: str) -> Tensor:
    """The squared ("l2"), absolute ("l1") or Huber ("smooth_l1") error, element by element."""
    return _DISTANCES[name](error)
