"""What the multi-agent recipes share."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlkit.envs import CatFrames, EnvBase, Transform
from rlkit.recipes.common.observations import AsVector, action_transforms, observed


class GroupLosses(nn.ModuleDict):
    """The losses of all groups as one, so that one update trains them all."""

    def forward(self, batch: TensorDictBase) -> TensorDict:
        return TensorDict({group: loss(batch) for group, loss in self.items()})


def agent_groups(env: EnvBase) -> dict[str, list[Any]]:
    """For each group, the keys of what its agents observe, apart from masks."""
    names = [name for name in env.specs.action if (name, "action") in env.specs.action]
    seen = [key for key in observed(env) if key[-1] != "action_mask"]
    groups = {name: [key for key in seen if key[0] == name] for name in names}
    if not groups or not all(groups.values()):
        raise ValueError(
            'This recipe needs groups of agents that each have an "observation" and an "action", '
            f"but the env's actions are {env.action_keys}. Use ppo or dqn for a single agent."
        )
    return groups


def state_keys(env: EnvBase) -> list[Any]:
    """The key of the env's "state". Where it has none, all that the agents observe stands in."""
    if ("state",) in observed(env):
        return [("state",)]
    return [key for keys in agent_groups(env).values() for key in keys]


def agent_transforms(
    env: EnvBase, *, frame_stack: int = 1, rescale: bool = True
) -> list[Transform]:
    """What makes vectors of the "state" and of what agents see. The options are `RunConfig`'s."""
    specs, own = observed(env), [key for keys in agent_groups(env).values() for key in keys]
    transforms: list[Transform] = [
        AsVector(key, specs[key], group_dims=1)
        for key in own
        if len(specs[key].shape) != 2 or not specs[key].dtype.is_floating_point
    ]
    transforms += action_transforms(env) if rescale else []
    if frame_stack > 1:
        transforms.append(CatFrames(frame_stack, in_keys=own))
    if ("state",) in specs and len(specs["state",].shape) != 1:
        transforms.append(AsVector(("state",), specs["state",], group_dims=0))
    return transforms
