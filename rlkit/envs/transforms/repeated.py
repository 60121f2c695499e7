"""The env behind `FrameSkip`."""

from functools import partial
from typing import Any

from torch import Tensor

from rlkit._keys import to_path
from rlkit._tensordicts import Leaves
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import DONE, EnvSpecs
from rlkit.envs.state import Stateful, merge
from rlkit.envs.transforms.base import Transform


class Repeated(EnvBase):
    """Repeats each action and sums the rewards. A row whose episode ends stops there."""

    def __init__(self, env: EnvBase, repeats: int) -> None:
        self._setup(env.specs, env.batch_size, env.device)
        self.env, self.repeats = env, repeats

    def _restart(self, mask: Tensor | None) -> Leaves:
        return self.env._restart(mask)

    def _advance(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        outcome = self.env._advance(row, mask)
        for _ in range(self.repeats - 1):
            running = ~outcome[DONE].squeeze(-1)
            running = running if mask is None else running & mask
            if not self._is_native() and not running.any():
                break
            later = self._advance_rows(row, running)
            for path in self.specs.reward.leaves():
                later[path] = later[path] + outcome[path]
            for group in self.specs.done_groups:  # A member that ends stops there too.
                key, active = to_path(group.key), outcome[group.path("active")].squeeze(-1)
                own = {path: value for path, value in later.items() if path[: len(key)] == key}
                later.update(merge(active, own, outcome))
            outcome = merge(running, later, outcome)
        return outcome

    def _advance_rows(self, row: Leaves, running: Tensor) -> Leaves:
        """Tensor code steps every row, so the state of those that have ended is put back."""
        advance = partial(self.env._advance, row, running)
        for part in self.env.modules():
            if isinstance(part, Stateful) and part._state_specs:
                advance = partial(part._masked, running, advance)
        return dict(advance())

    def _is_native(self) -> bool:
        return self.env._is_native()

    def _undeclared(self) -> list[str]:
        return self.env._undeclared()

    def _transforms(self) -> list[tuple[Transform, EnvSpecs]]:
        return self.env._transforms()

    def _move(self, device: Any) -> None:
        super()._move(device)
        self.env._move(device)
