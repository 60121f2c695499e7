"""A check that an env does what its specs say."""

import warnings

import torch

from rlkit._keys import show
from rlkit._tensordicts import flatten
from rlkit.envs.adapters.batched import BatchedStepper
from rlkit.envs.base import EnvBase, scoring, stepper_of
from rlkit.envs.tensors import TensorStepper


def check_env_specs(env: EnvBase, *, steps: int = 50, seed: int = 0) -> None:
    """Run `env` with random actions, and raise if anything contradicts its specs.

    Every step checks keys, shapes and dtypes anyway. This also checks ranges and partial resets,
    and whether it is native as declared. It seeds and resets the env.

    >>> from rlkit.envs import GymEnv
    >>> check_env_specs(GymEnv("CartPole-v1"))
    """
    stepper = stepper_of(env)
    env.set_seed(seed)
    base = stepper.base if isinstance(stepper.base, TensorStepper) else None
    before = set(base.settings.changed(base.env)) if base else set()
    data = flatten(env.rollout(steps, break_when_any_done=False))
    flat = env.specs.flat
    specs = {**flat.observed, **{("next", *path): spec for path, spec in flat.outcome.items()}}
    for path, spec in specs.items():
        outside = ~spec.in_range(data[path])
        if outside.any():
            value = data[path][outside.expand_as(data[path])][0].item()
            raise ValueError(f"{show(path)} holds {value:g}, which is outside its spec, {spec}.")
    if base and base.native and (names := base.settings.changed(base.env).keys() - before):
        raise ValueError(
            f"{base.name} is declared native, but its steps or resets change "
            f"{', '.join(sorted(names))}. Use register_state for that, or declare native = False."
        )
    warn_about_declarations(env)
    if isinstance(stepper.base, BatchedStepper):  # Its rows share a random stream.
        return
    if not stepper.native and (base or stepper.transforms()) and env.batch_size.numel() > 1:
        check_partial_reset(env, seed)


def warn_about_declarations(env: EnvBase, stacklevel: int = 3) -> None:
    """Name the declaration whose lack keeps an env with registered state out of a graph."""
    if names := stepper_of(env).undeclared():
        warnings.warn(
            f"The env steps outside the compiled graph, as `native = True` is missing from "
            f"{' and '.join(names)}. Add it to the class if all its state is registered and a "
            "reset has no other effect. Otherwise add `native = False`.",
            stacklevel=stacklevel,
        )


def check_partial_reset(env: EnvBase, seed: int) -> None:
    """The first row is reset. The last must then step as it does when there is no reset."""
    mask = torch.zeros(env.batch_size.numel(), dtype=torch.bool)
    mask[0] = True

    def last_row(reset: bool) -> dict[tuple[str, ...], torch.Tensor]:
        _, td = env.step_and_maybe_reset(env.rand_action(env.reset(seed=seed)))
        if reset:
            td = env.reset(mask.reshape(env.batch_size))
        env.set_seed(seed)  # The reset may have drawn from the stream that the step draws from.
        leaves = flatten(env.step(env.rand_action(td)))
        return {p: v.flatten(0, len(env.batch_size) - 1)[-1] for p, v in leaves.items()}

    with scoring(env):  # Running statistics would tie the rows together.
        first, again, after_reset = (last_row(reset) for reset in (False, False, True))
    for path, value in first.items():
        if torch.equal(value, again[path]) and not torch.equal(value, after_reset[path]):
            raise ValueError(
                f"Resetting the first env changed {show(path)} in the last. A reset must change "
                "only the rows in its mask, unless all state is declared with register_state."
            )
