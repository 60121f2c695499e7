"""A check for your own simulators."""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from rlkit._keys import show
from rlkit._plain import is_plain
from rlkit._tensordicts import flatten
from rlkit.envs import EnvBase, Simulator, SimulatorEnv, check_env_specs
from rlkit.envs.checks import check_partial_reset
from rlkit.testing.conformance import assert_same, check_containers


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
        if not value[~first].equal(before[path][~first]):
            raise AssertionError(f"Resetting the first env changed {show(path)} in the others.")


def _check_resumes(saved: EnvBase, loaded: EnvBase, steps: int, seed: int) -> None:
    _, root = _play(saved, saved.reset(seed=seed), steps // 2 + 1)
    state = saved.state_dict()
    if not is_plain(state):
        raise AssertionError(
            "state_dict() must hold only dicts, lists, tuples, arrays, numbers, strings and None."
        )
    expected, _ = _play(saved, root, steps)
    loaded.check_state(state)
    loaded.load_state_dict(state)
    if loaded.lost_episodes() is None:
        what = "state_dict() leaves something out. After a load"
        assert_same(_play(loaded, root, steps)[0], expected, what=what)
