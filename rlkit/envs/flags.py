"""How the flags of the root and of groups follow from those that an env reports."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves, align
from rlkit.envs.layout import DONE, TERMINATED, TRUNCATED, EnvSpecs

ROOT_FLAGS = (DONE, TERMINATED, TRUNCATED)


def settle_flags(
    outcome: Leaves, before: Leaves, specs: EnvSpecs, batch: torch.Size, device: torch.device
) -> None:
    """Complete the flags of a step in place. `before` holds the members' flags until now."""
    both = TERMINATED in outcome and TRUNCATED in outcome
    if both and DONE not in outcome and not specs.done_groups:
        outcome[DONE] = outcome[TERMINATED] | outcome[TRUNCATED]
        return

    def reported(keys: tuple[KeyPath, KeyPath, KeyPath]) -> tuple[Tensor, Tensor]:
        done, terminated, truncated = map(outcome.get, keys)
        if truncated is None:
            truncated = specs.flat.flags[keys[0]].zero(batch, device=device)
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


def settle_arrays(arrays: Mapping[KeyPath, Any], specs: EnvSpecs) -> None:
    """Complete the groups' flags of a simulator, in place. Members end when the root does."""
    for group in specs.done_groups:
        # Transposed, the flags of the root broadcast over a group.
        done, terminated, truncated = (arrays[path].T for path in group.flags)
        running = ~(terminated | truncated)
        terminated |= running & arrays[TERMINATED].T
        truncated |= running & arrays[TRUNCATED].T
        done[...] = terminated | truncated
        arrays[group.path("active")][...] = ~done.T


def end_with_members(outcome: Leaves, specs: EnvSpecs, before: Leaves, inside: EnvSpecs) -> None:
    """End the episodes in which it was a transform that left no member running.

    `before` is the step as it was `inside` the transforms.
    """
    rank = outcome[DONE].ndim - 1

    def everyone(leaves: Leaves, of: EnvSpecs, flag: str) -> Tensor:
        flags = [leaves[group.path(flag)].flatten(rank) for group in of.done_groups]
        return torch.cat(flags or [leaves[flag,]], -1).all(-1, keepdim=True)

    ended = everyone(outcome, specs, "done") & ~everyone(before, inside, "done") & ~outcome[DONE]
    terminated = everyone(outcome, specs, "terminated")
    outcome[TERMINATED] = outcome[TERMINATED] | (ended & terminated)
    outcome[TRUNCATED] = outcome[TRUNCATED] | (ended & ~terminated)
    outcome[DONE] = outcome[DONE] | ended


def starting_flags(specs: EnvSpecs, batch: torch.Size, device: torch.device) -> Leaves:
    """The members' flags at the start of an episode."""
    flags: Leaves = {}
    for group in specs.done_groups:
        flags.update({key: specs.flat.flags[key].zero(batch, device=device) for key in group.flags})
        flags[group.path("active")] = ~flags[group.flags[0]]
    return flags
