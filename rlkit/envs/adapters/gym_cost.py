"""A step of six values beneath Gymnasium's wrappers, which take only five."""

from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit


class CostInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Moves the cost of a step of six values to `info["cost"]`. It has no state."""

    def step(self, action: Any) -> Any:
        step: Any = self.env.step(action)
        if len(step) != 6:
            return step
        observation, reward, cost, terminated, truncated, info = step
        return observation, reward, terminated, truncated, {**info, "cost": cost}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def pass_cost_on(env: Any) -> Any:
    """A newly made `env`, in which a sixth value gets through the wrappers."""
    wrapper, inner = None, env
    while type(inner) in (OrderEnforcing, PassiveEnvChecker, TimeLimit):
        wrapper, inner = inner, inner.env
    if wrapper is None:
        return CostInInfo(env)
    wrapper.env = CostInInfo(inner)
    return env
