"""A step of six values beneath the wrappers of `gymnasium.make`, which take only five."""

from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rlkit.envs.adapters.costs import Cost, returns_six


class CostInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Moves the cost of a step of six values to `info["cost"]`."""

    def step(self, action: Any) -> Any:
        step: Any = self.env.step(action)
        if len(step) != 6:
            return step
        observation, reward, cost, terminated, truncated, info = step
        return observation, reward, terminated, truncated, {**info, "cost": cost}


def pass_cost_on(env: Any, cost: Cost) -> Cost:
    """Let a sixth value through the wrappers of a newly made `env`. Returns the `cost=` to use."""
    wrapper, inner = None, env
    while type(inner) in (OrderEnforcing, PassiveEnvChecker, TimeLimit):
        wrapper, inner = inner, inner.env
    if wrapper is None or not (cost is True or returns_six(inner)):
        return cost
    wrapper.env = CostInInfo(inner)
    return True if cost is None else cost
