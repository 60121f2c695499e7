"""The parent's stand-in for the envs in a `MultiCollector`'s workers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch

from rlkit._moments import MomentSync, RunningMoments
from rlkit._workers.pickling import dumps
from rlkit.envs.base import EnvBase, attribute_of, stepper_of
from rlkit.envs.description import AbsentStepper
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.serial import call_env, check_alike
from rlkit.envs.state import move
from rlkit.envs.stepper import Placed
from rlkit.envs.transforms import base as transforms
from rlkit.envs.transforms.inference import check_members


class Description(NamedTuple):
    """A worker's env. The statistics are those inside the transforms, not further copies."""

    name: str
    specs: EnvSpecs
    batch_size: tuple[int, ...]
    backend: str | None
    training: bool
    statistics: list[RunningMoments]
    settings: list[str]
    transforms: Placed
    flaw: str | None  # Why the transforms cannot go with an inference policy.


def describe(env: EnvBase, *, whole: bool) -> Description:
    """Describe an env, with its transforms only if `whole`."""
    chain, inside, flaw = stepper_of(env).transforms(), set(env.modules()), None
    for transform, _ in chain:
        if transforms.is_learning(transform) and transform not in inside:
            raise ValueError(
                f"The {type(transform).__name__} is inside a batch of envs, where its statistics "
                "cannot be merged with the other workers'. Put it around the batch instead."
            )
    try:
        check_members(env)
        dumps(chain)
    except ValueError as error:
        flaw = str(error)
    except Exception as error:
        flaw = f"The transforms cannot be sent from a worker process: {error}."
    settings = [
        type(each).__name__ if transforms.has_statistics(each) else transforms.describe(each)
        for each, _ in chain
    ]
    basics = stepper_of(env).name, env.specs, tuple(env.batch_size), env.backend, env.training
    sent = chain if whole and not flaw else []
    return Description(*basics, MomentSync(env).moments, settings, sent, flaw)


def call_envs(env: EnvBase, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A worker's part of `RemoteEnv.call`: from each member of `env`, or from `env` itself."""
    try:
        each = attribute_of(env, "call")
    except AttributeError:
        return [call_env(env, name, args, kwargs)]
    return each(name, *args, **kwargs)


class RemoteEnv(EnvBase):
    """The specs and the mode of the envs behind one batch. Only their workers can step them."""

    def __init__(
        self,
        described: Sequence[Description],
        joined: int,
        device: torch.device,
        call: Callable[..., list[Any]],
    ) -> None:
        first = described[0]
        for index, other in enumerate(described):
            check_alike((first.specs, first.batch_size), (other.specs, other.batch_size), index)
            shapes = [[m.mean.shape for m in one.statistics] for one in (first, other)]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"Workers share one normaliser, but worker {index} has other statistics than "
                    "the first. Give every env the same VecNorm."
                )
        rows, *rest = first.batch_size or (1,)
        batch_size = torch.Size((rows * joined, *rest))
        self._setup(stepper := RemoteStepper(first.name, first.specs, batch_size, device))
        self.backend, self.training, self._call = first.backend, first.training, call
        self.mode: bool | None = None
        """What `train` or `eval` last set. Until then the envs stay as their factory made them."""
        stepper.placed = first.transforms
        for transform, _ in first.transforms:
            transform.eval()  # These copies see no data. They only pass statistics on.
        stepper.flaw = next(filter(None, (one.flaw for one in described)), None)
        if any(other.settings != first.settings for other in described):
            stepper.flaw = "The workers have different transforms, so none of them is the policy's."

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, or read an attribute, once the queued batches are done."""
        return self._call("call", name, args, kwargs)

    def train(self, mode: bool = True) -> Self:
        self.mode = mode
        return super().train(mode)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(RemoteStepper.why)

    _use = set_seed = get_extra_state = _refuse

    def extra_repr(self) -> str:
        return f"{self._stepper.name}, {super().extra_repr()}"


class RemoteStepper(AbsentStepper):
    """Holds copies of the workers' transforms, unless a `flaw` keeps those from the policy."""

    why = (
        "These envs belong to the workers of a MultiCollector. Make another env with its factory, "
        "or save the collector."
    )
    placed: Placed
    flaw: str | None

    def transforms(self) -> Placed:
        if self.flaw:
            raise ValueError(self.flaw)
        return self.placed

    def move(self, device: torch.device) -> None:
        super().move(device)
        for transform, _ in self.placed:
            move(transform.to(device), device)
