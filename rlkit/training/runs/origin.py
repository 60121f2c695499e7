"""Which code made a run, so that it is never rebuilt or resumed as another."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rlkit._keys import show
from rlkit._seeding import seeded
from rlkit._tensordicts import Leaves, flatten
from rlkit.envs import EnvSpecs
from rlkit.envs.base import scoring
from rlkit.training.runs.config import RunConfig

_ROWS = 8
_TOLERANCE = 0.02  # A GPU's convolutions differ from a CPU's in the third digit.


class Origin(NamedTuple):
    """The user's own code in a run. Each field is empty where the run used rlkit's.

    Attributes:
        config: `module:Name` of the class of the settings.
        loop: The module that holds the training loop.
        makes_env: Whether that class overrides `make_env`.
    """

    config: str = ""
    loop: str = ""
    makes_env: bool = False

    @classmethod
    def of(cls, config: RunConfig, loop: str) -> "Origin":
        kind = type(config)
        name = "" if _is_ours(kind.__module__) else f"{kind.__module__}:{kind.__qualname__}"
        return cls(name, "" if _is_ours(loop) else loop, not _is_ours(kind.make_env.__module__))

    @property
    def has_command(self) -> bool:
        """Whether `rlkit train` can resume the run."""
        return not (self.loop or self.config.startswith("__main__:") or "<" in self.config)

    def check_resumes(self, saved: "Origin", folder: object) -> None:
        """Raise if rlkit's code would take the place of the user's."""
        if (saved.config and not self.config) or (saved.loop and not self.loop):
            raise ValueError(
                f"The run in {folder} was trained by {saved.describe()}, and the built-in recipe "
                "would go on differently. Run that code again, with resume=True in its config."
            )

    def describe(self) -> str:
        """The user's code, as a noun."""
        parts = [self.config and f"the class {self.config}", self.loop and f"a loop in {self.loop}"]
        return " and ".join(filter(None, parts))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "rlkit"


def sample_behaviour(policy: nn.Module, specs: EnvSpecs) -> dict[str, Any]:
    """A few raw observations, and all that `policy` writes for them without drawing at random."""
    with seeded(0):
        inputs = {}
        for key, spec in specs.observation.leaves().items():
            value = spec.rand(_ROWS)
            if key in specs.flat.masks or key[-1] == "active":
                value = torch.ones_like(value)
            elif value.is_floating_point():  # Some spaces give the largest float for no bound.
                value = value.where(value.abs() < 1e9, spec.project(torch.randn_like(value)))
            inputs[key] = value
    once, again = (_outputs(policy, specs, inputs, seed) for seed in (0, 1))
    outputs = {key: value for key, value in once.items() if value.equal(again[key])}
    return {"inputs": _listed(inputs), "outputs": _listed(outputs)}


def other_behaviour(policy: nn.Module, specs: EnvSpecs, sample: dict[str, Any]) -> str | None:
    """The name of an output in which `policy` differs from the one that gave `sample`."""
    found = _outputs(policy, specs, {tuple(key): value for key, value in sample["inputs"]}, 0)
    for key, expected in sample["outputs"]:
        if (value := found.get(tuple(key))) is None or value.shape != expected.shape:
            continue  # Another release may write other entries beside the action.
        close = value.double().isclose(expected.double(), _TOLERANCE, _TOLERANCE)
        # Rounding may tip one choice among near ties.
        if (~close).reshape(_ROWS, -1).any(1).sum() > (0 if value.is_floating_point() else 1):
            return show(tuple(key))
    return None


def _outputs(policy: nn.Module, specs: EnvSpecs, inputs: Leaves, seed: int) -> Leaves:
    device = next((weight.device for weight in policy.parameters()), torch.device("cpu"))
    batch: TensorDict = specs.observation.zero(_ROWS).update(TensorDict(inputs, [_ROWS]))
    batch["is_init"] = torch.ones(_ROWS, 1, dtype=torch.bool)
    with (
        seeded(seed, [device] if device.type == "cuda" else []),
        torch.no_grad(),
        scoring(policy),
        set_interaction_type(InteractionType.DETERMINISTIC),
    ):
        written = flatten(policy(batch.clone().to(device)))
    return {k: v.cpu() for k, v in written.items() if isinstance(v, Tensor) and k not in inputs}


def _listed(leaves: Leaves) -> list[Any]:
    return [[list(key), value] for key, value in leaves.items()]
