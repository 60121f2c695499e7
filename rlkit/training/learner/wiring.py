"""What a `Learner` demands of its parts, so that all of them learn."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rlkit.objectives import TargetUpdater
from rlkit.objectives.targets import Adopted, losses_in, target_groups


def check_types(loss: Any, optimizers: Sequence[Any], updater: Any) -> None:
    """Raise for a part that is not what its name says."""
    if not isinstance(loss, nn.Module):
        raise TypeError(f"loss must be an nn.Module, but got a {type(loss).__name__}.")
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(
            f"optimizer must be a torch optimiser or a list of them, but got {optimizers!r}. "
            "Pass, for example, torch.optim.Adam(loss.parameters())."
        )
    if updater is not None and not callable(getattr(updater, "step", None)):
        raise TypeError(f"target_updater needs a step() method, which {updater!r} lacks.")


def check_wiring(loss: nn.Module, optimizers: Sequence[Optimizer], updater: Any) -> None:
    """Raise for a weight that would not be trained, or a target that would not follow it."""
    for name, module in loss.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"{name or 'The loss'} is a DistributedDataParallel, which averages gradients in "
                "backward(). A Learner never calls that, so each rank would train apart. Take the "
                "wrapper off, and use a DataParallelLearner."
            )
    named = dict(loss.named_parameters())
    if lazy := [name for name, p in named.items() if nn.parameter.is_lazy(p)]:
        raise ValueError(
            f"{', '.join(lazy)} belong to lazy layers that have not been initialised. Run the "
            "networks on one batch before building the loss and the optimiser."
        )
    pairs = [pair for each in losses_in(loss) for pair in each.target_pairs()]
    moved = {p for _, target in pairs for p in target.parameters()}
    moved |= {p for each in optimizers for group in each.param_groups for p in group["params"]}
    if missed := [name for name, p in named.items() if p.requires_grad and p not in moved]:
        raise ValueError(
            f"The optimiser does not hold {', '.join(missed)}, which would not be trained. Build "
            "it from loss.parameters(), or freeze them with requires_grad_(False)."
        )
    updater = updater.updater if isinstance(updater, Adopted) else updater
    if isinstance(updater, TargetUpdater):
        followed = {(id(online), id(target)) for online, target in updater.weights}
        needed = (pair for group in target_groups(loss) for pair in group.weights)
        if any((id(online), id(target)) not in followed for online, target in needed):
            raise ValueError(
                f"This {type(updater).__name__} does not move all targets of the "
                f"{type(loss).__name__}. Build it on the loss that the Learner gets, after any "
                "change of its networks."
            )


def take_updater(loss: nn.Module, given: Any) -> Any:
    """What is to move the targets: `given`, or else the one updater that was built on the loss."""
    losses = losses_in(loss)
    if given is None:
        built = {each.last_updater for each in losses if each.target_pairs()}
        if len(built) != 1 or None in built:
            return None
        given = Adopted(built.pop())
    elif isinstance(given, TargetUpdater):
        given.adopted_at = None
    for each in losses:
        each.check_targets = False
    return given
