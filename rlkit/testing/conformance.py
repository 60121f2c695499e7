"""Checks that an env, a transform or a simulator behaves the same wherever it is put."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import show
from rlkit._plain import is_plain
from rlkit._tensordicts import align, flatten, groups_of
from rlkit.collectors import Collector, InferencePolicy
from rlkit.envs import (
    Compose,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    Simulator,
    SimulatorEnv,
    Transform,
    TransformedEnv,
    check_env_specs,
    spawn_seeds,
)
from rlkit.envs.base import stepper_of
from rlkit.envs.checks import check_partial_reset
from rlkit.envs.layout import DONE, IS_INIT, ROOT_FLAGS
from rlkit.testing.assertions import require
from rlkit.testing.counting import CountingEnv

Factory = Callable[[], EnvBase]


def assert_same(
    actual: TensorDictBase, expected: TensorDictBase, *, tolerance: float = 0.0, what: str = "data"
) -> None:
    """Assert equal keys, batch sizes of the root and of groups, dtypes and values."""
    got, want = flatten(actual), flatten(expected)
    require(
        got.keys() == want.keys(), f"{what}: only one side has {show(*got.keys() ^ want.keys())}."
    )
    shapes = [(tuple(td.batch_size), groups_of(td)) for td in (actual, expected)]
    require(shapes[0] == shapes[1], f"{what}: batch sizes are {shapes[0]}, not {shapes[1]}.")
    for path, value in want.items():
        message = partial("{}: {} differs. {}".format, what, show(path))
        torch.testing.assert_close(got[path], value, rtol=tolerance, atol=tolerance, msg=message)


def check_rollout(env: EnvBase, data: TensorDictBase) -> None:
    """Assert that `data`, a rollout of `env` with random actions, keeps the rules of transitions.

    It has exactly the keys, shapes and dtypes of the specs, and no empty group. Within an episode,
    each step starts where the last ended. Flags agree with each other, and members stay ended.
    """
    time, leaves = len(env.batch_size), flatten(data)
    require(data.names[-1] == "time", 'The last batch dimension is not named "time".')
    for step in (0, -1):
        blank: Any = data[..., step].apply(torch.zeros_like, filter_empty=False)
        assert_same(blank, env.fake_tensordict(), what="The rollout beside the specs")
    empty = [k for k, v in data.items(True) if isinstance(v, TensorDictBase) and v.is_empty()]
    require(not empty, f"{empty} are empty groups.")

    def earlier(value: Tensor) -> Tensor:
        return value.narrow(time, 0, value.shape[time] - 1)

    def later(value: Tensor) -> Tensor:
        return value.narrow(time, 1, value.shape[time] - 1)

    done = leaves["next", *DONE]
    going = ~earlier(done).squeeze(-1)
    require(later(leaves[IS_INIT]).equal(earlier(done)), '"is_init" does not follow "done".')
    for path in env.specs.flat.observed:
        same = later(leaves[path])[going].equal(earlier(leaves["next", *path])[going])
        require(same, f'{show(path)} is not what the step before left under "next".')
    for keys in (ROOT_FLAGS, *(g.flags for g in env.specs.done_groups)):
        ended, terminated, truncated = (leaves["next", *key] for key in keys)
        require(ended.equal(terminated | truncated), f"{show(keys[0])} is not the other two flags.")
        require((ended | ~align(done, ended)).all(), f"{show(keys[0])} is off at the root's end.")
        for key, flag in zip(keys[1:], (terminated, truncated), strict=True):
            kept = ~earlier(ended)[going] | (later(flag) == earlier(flag))[going]
            require(kept.all(), f"{show(key)} changed after its member had ended.")
    for group in env.specs.done_groups:
        active, name = leaves[group.path("active")], show(group.path("active"))
        follows = leaves["next", *group.path("active")].equal(~leaves["next", *group.flags[0]])
        require(follows and active[leaves[IS_INIT].squeeze(-1)].all(), f"{name} is wrong.")


class _Replay:
    """A policy that takes the actions of a rollout again."""

    def __init__(self, env: EnvBase, data: TensorDictBase) -> None:
        self.steps = iter(data.select(*env.action_keys).unbind(-1))

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        return td.update(next(self.steps))


def _rollout(env: EnvBase, steps: int, seed: int, replay: Any = None) -> TensorDictBase:
    with env:
        env.set_seed(seed)
        policy = None if replay is None else _Replay(env, replay)
        data = env.rollout(steps, policy, break_when_any_done=False)
        check_rollout(env, data)
    return data


def check_containers(
    factory: Factory | Sequence[Factory],
    *,
    n: int = 3,
    steps: int = 20,
    seed: int = 0,
    parallel: bool | str = True,
) -> TensorDictBase:
    """Assert that equal seeds give equal data alone, in `SerialEnv` and in `ParallelEnv`.

    `parallel` may name a start method, or be false to leave `ParallelEnv` out. Returns the rollout
    of the `n` envs.

    >>> check_containers(lambda: CountingEnv((2, 5)), parallel=False).batch_size
    torch.Size([3, 20])
    """
    factories = [factory] * n if callable(factory) else list(factory)
    n = len(factories)
    batch = _rollout(SerialEnv(n, factories), steps, seed)
    for row, (make, own) in enumerate(zip(factories, spawn_seeds(seed, n), strict=True)):
        alone = _rollout(make(), steps, own, batch[row])
        assert_same(alone, batch[row], what=f"Env {row} alone and in SerialEnv")
    if parallel:
        options: Any = {} if parallel is True else {"start_method": parallel}
        workers = _rollout(ParallelEnv(n, factories, min(n, 2), **options), steps, seed)
        assert_same(workers, batch, what="ParallelEnv and SerialEnv")
    return batch


def check_transform(
    make_transform: Callable[[], Transform],
    factory: Factory | None = None,
    *,
    steps: int = 20,
    seed: int = 0,
    parallel: bool | str = False,
    compile: bool = False,
) -> None:
    """Assert that a transform keeps its specs, and gives equal data inside and around a batch.

    `factory` makes the env, by default one whose episodes end at different times. `compile` also
    compares a compiled collector with an eager one. It suits transforms that treat each env on its
    own and draw no noise. One that is declared `trusted` must act as it does when it is not.

    >>> from rlkit.envs import RewardSum
    >>> check_transform(RewardSum)
    """
    make = factory or partial(CountingEnv, (2, 5), echo=True)

    def inside() -> EnvBase:
        return TransformedEnv(make(), make_transform())

    def around() -> EnvBase:
        return TransformedEnv(SerialEnv(3, make), make_transform())

    with inside() as env:
        check_env_specs(env, steps=steps, seed=seed)
    expected = check_containers(inside, steps=steps, seed=seed, parallel=parallel)
    actual = _rollout(around(), steps, seed, expected)
    assert_same(actual, expected, tolerance=1e-6, what="The transform around and inside a batch")
    if any(member.trusted for member in Compose(make_transform())):
        _check_trust(make_transform, make, min(steps, 8), seed)
    if compile:
        for build in (inside, around):
            compiled, eager = (_collect(build(), steps, seed, mode) for mode in ("strict", False))
            assert_same(compiled, eager, tolerance=1e-4, what="Compiled and eager")


def _check_trust(
    make_transform: Callable[[], Transform], make: Factory, steps: int, seed: int
) -> None:
    """Compare the transform with one whose hooks get copies and are checked."""
    results = []
    for is_declared in (True, False):
        transform = Compose(make_transform())
        for member in () if is_declared else transform:
            member.trusted = False
        inner, probe = make(), _Probe()
        stepper_of(inner).hides_transforms = True  # Its own are part of the raw env here.
        env = TransformedEnv(inner, probe, transform)
        data = _rollout(env, steps, seed)
        require(probe.is_intact(), "The transform is trusted, but changes a tensor in place.")
        results.append((data, _seen_at_inference(env, make(), steps, seed)))
    for actual, expected, where in zip(*results, ("In an env", "At inference"), strict=True):
        assert_same(actual, expected, what=f"{where}, trusted and not")


class _Probe(Transform):
    """Keeps each tensor that passes it, as a transform with a memory may, beside a copy."""

    native = trusted = True

    def __init__(self) -> None:
        super().__init__()
        self.passed: list[tuple[Tensor, Tensor]] = []

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        self.passed += [(value, value.clone()) for value in flatten(next_td).values()]
        return next_td

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        return self.on_step(td)

    def for_inference(self) -> None:
        return None

    def is_intact(self) -> bool:
        return all(value.equal(copied) for value, copied in self.passed)


def _seen_at_inference(env: EnvBase, raw: EnvBase, steps: int, seed: int) -> TensorDictBase:
    """What a policy behind the transforms of `env` is given when it runs in `raw`."""
    seen: list[Any] = []
    generator = torch.Generator().manual_seed(seed)
    actions = env.specs.action.rand(env.batch_size, generator=generator)

    def policy(td: TensorDictBase) -> TensorDictBase:
        seen.append(td.select(*env.specs.observation.leaves(), strict=False).clone())
        return td.update(actions)

    with raw:
        root, behind = raw.reset(seed=seed), InferencePolicy(policy, env)
        for _ in range(min(steps, 4)):  # The raw env takes its own actions, which are legal.
            root = raw.step_and_maybe_reset(raw.rand_action(behind(root)))[1]
    return torch.stack(seen)  # type: ignore[return-value]


def _collect(env: EnvBase, steps: int, seed: int, compile: Any) -> TensorDictBase:
    env.set_seed(seed)
    actions, frames = env.rand_action(env.reset()).select(*env.action_keys), env.batch_size.numel()
    with Collector(
        env, lambda td: td.update(actions), frames_per_batch=frames * steps, compile=compile
    ) as collector:
        return next(iter(collector))


def check_simulator(
    make_simulator: Callable[[], Simulator],
    *,
    steps: int = 20,
    seed: int = 0,
    parallel: bool | str = False,
) -> None:
    """Assert that a simulator keeps the array protocol.

    Its values keep to its specs. Equal seeds give equal data, alone and bound to the arrays of a
    batch. A reset changes only the rows in its mask. After a save and a load it goes on exactly,
    unless it says that it cannot. Let `steps` be enough for some episodes to end. `parallel` is as
    in `check_containers`.

    >>> from rlkit.envs import GymEnv
    >>> check_simulator(lambda: GymEnv("CartPole-v1").simulator)
    """

    def make() -> EnvBase:
        return SimulatorEnv(make_simulator())

    with make() as env:
        check_env_specs(env, steps=steps, seed=seed)
        if env.batch_size.numel() > 1:
            _check_other_rows_stay(env, seed)
            check_partial_reset(env, seed)
    check_containers(make, n=2, steps=steps, seed=seed, parallel=parallel)
    with make() as saved, make() as loaded:
        _check_resumes(saved, loaded, steps, seed)


def _play(env: EnvBase, root: TensorDictBase, steps: int) -> tuple[TensorDictBase, TensorDictBase]:
    """The transitions from `root` on, and the root after them."""
    transitions = []
    for _ in range(steps):
        transition, root = env.step_and_maybe_reset(env.rand_action(root.copy()))
        transitions.append(transition)
    return torch.stack(transitions), root  # type: ignore[arg-type, return-value]


def _check_other_rows_stay(env: EnvBase, seed: int) -> None:
    before = flatten(_play(env, env.reset(seed=seed), 1)[1])
    first = (torch.arange(env.batch_size.numel()) == 0).reshape(env.batch_size)
    for path, value in flatten(env.reset(first)).items():
        same = value[~first].equal(before[path][~first])
        require(same, f"Resetting the first env changed {show(path)} in the others.")


def _check_resumes(saved: EnvBase, loaded: EnvBase, steps: int, seed: int) -> None:
    _, root = _play(saved, saved.reset(seed=seed), steps // 2 + 1)
    state = saved.state_dict()
    require(
        is_plain(state),
        "state_dict() must hold only dicts, lists, tuples, arrays, numbers, strings and None.",
    )
    expected, _ = _play(saved, root, steps)
    loaded.check_state(state)
    loaded.load_state_dict(state)
    if loaded.lost_episodes() is None:
        what = "state_dict() leaves something out. After a load"
        assert_same(_play(loaded, root, steps)[0], expected, what=what)
