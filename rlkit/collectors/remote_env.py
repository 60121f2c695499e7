"""The parent's stand-in for the envs in a `MultiCollector`'s workers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch

from rlkit._moments import MomentSync, RunningMoments
from rlkit._workers.pickling import dumps
from rlkit.envs import EnvBase, Transform
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.serial import Members, check_alike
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
    transforms: list[tuple[Transform, EnvSpecs]]
    flaw: str | None  # Why the transforms cannot go with an inference policy.


def describe(env: EnvBase, members: object = None, whole: bool = True) -> Description:
    """Describe an env, with its transforms only if `whole`."""
    chain, inside, flaw = env._transforms(), set(env.modules()), None
    for transform, _ in chain:
        if transform._has_statistics and transform.training and transform not in inside:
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
    settings = [type(t).__name__ if t._has_statistics else t._describe() for t, _ in chain]
    basics = (
        env._source()._display_name(),
        env.specs,
        tuple(env.batch_size),
        env.backend,
        env.training,
    )
    sent = chain if whole and not flaw else []
    return Description(*basics, MomentSync(env).moments, settings, sent, flaw)


def call_envs(env: EnvBase, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A worker's part of `RemoteEnv.call`: from each member of `env`, or from `env` itself."""
    try:
        each = env._lookup("call")
    except AttributeError:
        return Members([lambda: env]).call(name, args, kwargs)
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
        self._setup(first.specs, torch.Size((rows * joined, *rest)), device)
        self.backend, self.training = first.backend, first.training
        self._first, self._call = first, call
        for transform, _ in first.transforms:
            transform.eval()  # These copies see no data. They only pass statistics on.
        self._mode: bool | None = None  # Until it is set, the envs stay as their factory made them.
        self._flaw = next(filter(None, (one.flaw for one in described)), None)
        if any(other.settings != first.settings for other in described):
            self._flaw = "The workers have different transforms, so none of them is the policy's."

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, or read an attribute, once the queued batches are done."""
        return self._call("call", name, args, kwargs)

    @property
    def mode(self) -> bool | None:
        """What `train` or `eval` last set. Until then the envs stay as their factory made them."""
        return self._mode

    def to(self, device: torch.device | str) -> Self:  # type: ignore[override]
        for transform, _ in self._first.transforms:
            transform.to(device)._move(torch.device(device))
        return super().to(device)

    def train(self, mode: bool = True) -> Self:
        self._mode = mode
        return super().train(mode)

    def _transforms(self) -> list[tuple[Transform, EnvSpecs]]:
        if self._flaw:
            raise ValueError(self._flaw)
        return self._first.transforms

    def _lookup(self, name: str) -> Any:
        # `InferencePolicy` compares the members' transforms, as the constructor has already.
        return lambda _: [self._first.settings]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "These envs belong to the workers of a MultiCollector. Make another env with its "
            "factory, or save the collector."
        )

    _claim = set_seed = get_extra_state = _refuse

    def extra_repr(self) -> str:
        return f"{self._first.name}, {super().extra_repr()}"
