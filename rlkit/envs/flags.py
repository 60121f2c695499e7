"""How the flags of the root and of groups follow from those that an env reports."""

import torch
from torch import Tensor

from rlkit._keys import Path
from rlkit._tensordicts import Leaves, align
from rlkit.envs.layout import DONE, TERMINATED, TRUNCATED, EnvSpecs

ROOT_FLAGS = (DONE, TERMINATED, TRUNCATED)


def settle_flags(
    outcome: Leaves, before: Leaves, specs: EnvSpecs, batch: torch.Size, device: torch.device
) -> None:
    """Complete the flags of a step in place. `before` holds the members' flags until now."""

    if (
        not specs.done_groups
        and DONE not in outcome
        and TERMINATED in outcome
        and TRUNCATED in outcome
    ):
        outcome[DONE] = outcome[TERMINATED] | outcome[TRUNCATED]
        return

    def reported(keys: tuple[Path, Path, Path]) -> tuple[Tensor, Tensor]:
        done, terminated, truncated = map(outcome.get, keys)
        if truncated is None:
            truncated = specs._flags[keys[0]].zero(batch, device=device)
        if done is not None:  # An end that is not a truncation is a termination.
            ended = done & ~truncated
            terminated = ended if terminated is None else terminated | ended
        return torch.zeros_like(truncated) if terminated is None else terminated, truncated

    members = []
    for group in specs.done_groups:
        terminated, truncated = reported(group.flags)
        if group.flags[0] in before:
            was_done, was_terminated, was_truncated = (before[key] for key in group.flags)
            terminated = was_terminated.where(was_done, terminated)
            truncated = was_truncated.where(was_done, truncated)
        members.append((terminated, truncated))

    if members and not any(key in outcome for key in ROOT_FLAGS):

        def everyone(flags: list[Tensor]) -> Tensor:
            return torch.cat([flag.flatten(len(batch)) for flag in flags], -1).all(-1, keepdim=True)

        root_terminated = everyone([terminated for terminated, _ in members])
        root_truncated = everyone([one | other for one, other in members]) & ~root_terminated
    else:
        root_terminated, root_truncated = reported(ROOT_FLAGS)
    outcome[DONE] = root_terminated | root_truncated
    outcome[TERMINATED], outcome[TRUNCATED] = root_terminated, root_truncated

    for group, (terminated, truncated) in zip(specs.done_groups, members, strict=True):
        running = ~(terminated | truncated)
        terminated = terminated | (running & align(root_terminated, running))
        truncated = truncated | (running & align(root_truncated, running))
        done = terminated | truncated
        outcome.update(zip(group.flags, (done, terminated, truncated), strict=True))
        outcome[group.path("active")] = ~done


def starting_flags(specs: EnvSpecs, batch: torch.Size, device: torch.device) -> Leaves:
    """The members' flags at the start of an episode."""
    flags: Leaves = {}
    for group in specs.done_groups:
        flags.update({key: specs._flags[key].zero(batch, device=device) for key in group.flags})
        flags[group.path("active")] = ~flags[group.flags[0]]
    return flags
