"""What a little random play shows of an env, in plain words. What would stop training raises."""

import reprlib
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from tensordict import TensorDict

from rlkit._keys import KeyPath, show
from rlkit._numbers import whole
from rlkit._seeding import seeded
from rlkit._tensordicts import Leaves, flatten
from rlkit.envs import EnvBase, EnvSpecs, step_mdp
from rlkit.envs.adapters.batched import BatchedStepper
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.adapters.tape import DIVERGED
from rlkit.envs.adapters.tensor_vector import VectorDriver
from rlkit.envs.base import attribute_of, scoring, stepper_of
from rlkit.envs.layout import METRICS, is_cost
from rlkit.specs import Bounded, Categorical, action_bounds, is_numeric
from rlkit.training.runs.config import RunConfig

Line = tuple[str, str]
"""A heading, such as "PROBLEM" or "note", and a sentence or two."""

_SECONDS, _TRIAL_STEPS = 10, 40
_PAIRS, _MOST_PAIRS = 8, 80  # Of episodes: those that show a reset within a step, and those to try.
_JUMPS = 4  # Of episodes: those in which a number must jump to its start, to be no coincidence.
_SAY_HOW_IT_RESETS = (
    "For a batched simulator, pass autoreset=True, and as final_key only an entry that holds the "
    "observations from before the reset."
)


def report(config: RunConfig, steps: int) -> Iterator[Line]:
    """The env's spaces, and what up to `steps` steps and a few short trials find."""
    steps = whole("steps", steps)
    config = replace(config, info_metrics=tuple(dict.fromkeys([*config.info_metrics, SUCCESS])))
    with seeded(0), config.make_env(1) as env:
        yield from _spaces(env.specs)
        data = _play(env, steps, deadline=time.perf_counter() + _SECONDS)
        played = len(data["is_init",])
        yield "played", f"{played:,} steps at random."
        yield from _episodes(data, env.specs, env.time_limit)
        base = stepper_of(env).base
        batched = base if isinstance(base, BatchedStepper) else None
        if batched and batched.horizon:
            yield "note", (
                f"It loses final observations, so training truncates episodes on step "
                f"{batched.horizon}, one before the limit, or sooner if all envs reset together. "
                "An evaluation plays them whole."
            )  # fmt: skip
        yield from _ends(env, batched, steps, deadline=time.perf_counter() + _SECONDS)
        if batched and batched.driver.final_key:
            yield from _partly_reset(data, env.specs)
        yield from _values(data, env.specs)
        yield from _wrappers(env)
        if names := stepper_of(env).undeclared():
            yield "note", f"{names[0]} could be compiled with the policy: declare native = True."
    yield from _trials(config, min(_TRIAL_STEPS, max(2, played // 10)), batched)


def _play(env: EnvBase, steps: int, deadline: float) -> Leaves:
    rows: list[Any] = []
    td = env.reset(seed=0)
    while len(rows) < steps and (not rows or time.perf_counter() < deadline):
        transition, td = env.step_and_maybe_reset(env.rand_action(td))
        rows.append(transition)
    return flatten(TensorDict.cat(rows))


def _spaces(specs: EnvSpecs) -> Iterator[Line]:
    for path, spec in specs.observation.exclude(*specs.reported).leaves().items():
        yield "mask" if path in specs.flat.masks else "observation", f"{show(path)}: {spec}"
    actions = specs.action.leaves()
    for path, spec in actions.items():
        yield "action", f"{show(path)}: {spec}"
    for path, spec in actions.items():
        if is_numeric(spec) and not torch.stack(action_bounds(spec)).isfinite().all():
            yield "note", f"{show(path)} lacks a bound, so exploration has no scale. Give it both."
    lone = actions.get(("action",))
    if ("reward",) not in specs.reward.leaves():
        choices = [isinstance(s, Categorical) and len(s.shape) == 1 for s in actions.values()]
        yield "recipes", "mappo or qmix" if all(choices) else "mappo"
    elif isinstance(lone, Categorical) and not lone.shape:
        yield "recipes", "ppo, dqn, pqn, sac, a2c, impala or reinforce"
    elif lone is not None and is_numeric(lone):
        yield "recipes", "ppo, sac, tqc, crossq, td3, ddpg, redq, a2c, impala or reinforce"
    else:
        yield "recipes", "ppo, a2c, impala or reinforce"


def _episodes(data: Leaves, specs: EnvSpecs, time_limit: int | None) -> Iterator[Line]:
    ends = data["next", "done"].flatten().nonzero().flatten()
    lengths = ends.diff(prepend=torch.tensor([-1]))
    if not len(ends):
        if time_limit is None:
            yield "PROBLEM", (
                "No episode ended, and no time limit is known. Training may never see a reset or "
                "report a return. Pass --max-episode-steps, or more --steps if episodes are long."
            )  # fmt: skip
        return
    terminated = int(data["next", "terminated"].flatten()[ends].sum())
    yield "episodes", (
        f"{len(ends):,} ended, after {lengths.min()} to {lengths.max()} steps: {terminated:,} "
        f"terminated and {len(ends) - terminated:,} were truncated."
    )  # fmt: skip
    timed_out = int(data["next", "truncated"].sum())
    if timed_out and terminated == len(ends) and lengths.min() < lengths.max():
        yield "note", (
            f"Every episode that timed out ({timed_out}) was also terminated. Unless the "
            "observation shows the time, report only truncated there, or values will be wrong."
        )  # fmt: skip
    if len(ends) < 2 or not lengths.min() == lengths.max() > 2:
        return
    clock = _clock(data, specs, len(ends), int(lengths[0]))
    if terminated == len(ends) and not clock:
        yield "note", (
            f"Every episode terminated after {lengths[0]} steps. If that is a time limit which "
            "the observation does not show, report it as truncated, or values will be wrong."
        )  # fmt: skip
    elif not terminated and clock:
        yield "note", (
            f"Every episode was truncated after {lengths[0]} steps, and {show(clock)} shows the "
            "time. If the task is over then, report it as terminated, or the policy will plan for "
            "steps that never come."
        )  # fmt: skip


def _clock(data: Leaves, specs: EnvSpecs, episodes: int, length: int) -> KeyPath | None:
    """An observation that counts up or down alike in all episodes, which have one length."""
    for path in specs.observation.exclude(*specs.reported).leaves():
        values = data[path][: episodes * length].reshape(episodes, length, -1)
        moves = values[0].double().diff(dim=0)
        counts = (moves > 0).all(0) | (moves < 0).all(0)
        if (counts & (values == values[0]).flatten(0, 1).all(0)).any():
            return path
    return None


def _ends(
    env: EnvBase, batched: BatchedStepper | None, steps: int, deadline: float
) -> Iterator[Line]:
    """Play whole episodes in pairs, which have one seed and, near their end, other actions.

    If two that have parted are truncated in the very same state, that is the next episode's start.
    Two that terminate there may have reached a goal, which only a batched simulator can rule out.
    """
    observed = list(env.observation_spec.exclude(*env.specs.reported).leaves())
    if batched and (batched.horizon or not isinstance(batched.driver, VectorDriver)):
        batched = None  # Its last observations are not read, or the adapter knows how it resets.

    def last_step(seed: int, parting: int = 0) -> tuple[int, Any]:
        with seeded(seed), scoring(env), warnings.catch_warnings(action="ignore"):
            td = env.reset(seed=seed)
            for length in count(1):
                if length == parting:
                    stepper_of(env).random.rng.manual_seed(seed)
                step = env.step(env.rand_action(td))
                if step["next", "done"].any() or length == steps or time.perf_counter() > deadline:
                    break
                td = step_mdp(step)
        return length, step

    def is_late(step: Any) -> bool:
        return bool(step["next", "truncated"].any() > step["next", "terminated"].any())

    alike, suspects, follows_actions = 0, 0, False
    for seed in range(_MOST_PAIRS):
        length, one = last_step(seed)
        if env.time_limit and length > env.time_limit:
            yield (
                "PROBLEM",
                f"An episode ran {length} steps, past its time_limit of {env.time_limit}.",
            )
            return
        if not one["next", "done"].any():
            break
        if not (is_late(one) or batched):
            continue
        again, other = last_step(
            seed, max(1, length - (max(2, length // 4) if is_late(one) else 2))
        )
        if not other["next", "done"].any() or _same(one.select(*observed), other.select(*observed)):
            continue
        late = is_late(one) and is_late(other)
        if not _same(one["next"].select(*observed), other["next"].select(*observed)):
            if late:
                return
            follows_actions |= again == length  # A start may depend on the step that draws it.
        elif late or (batched and _repeats_the_start(batched, other)):
            if (alike := alike + 1) == _PAIRS:
                yield "PROBLEM", (
                    "The last observation of an episode does not depend on the actions, so it is "
                    f"the first of the next. Take the reset out of step. {_SAY_HOW_IT_RESETS}"
                )  # fmt: skip
                return
        else:
            suspects += 1
    if batched and not follows_actions:
        if alike + suspects >= _PAIRS:
            yield "note", (
                "The last observation of an episode does not depend on the actions. Unless it is "
                f"a goal, it is the first of the next. {_SAY_HOW_IT_RESETS}"
            )  # fmt: skip
        else:
            yield "note", "Random play could not show whether it resets in the way that you said."


def _repeats_the_start(batched: BatchedStepper, step: Any) -> bool:
    """Whether the final observation of its latest step is the one that it has reset to."""
    starts = batched.fresh.items() if batched.driver.final_key else ()
    return bool(starts) and all(step["next", *path].equal(value) for path, value in starts)


def _partly_reset(data: Leaves, specs: EnvSpecs) -> Iterator[Line]:
    """Name the numbers that jump, on an episode's last step, to those that the next starts with.

    A task may carry some of its state over. `_ends` judges an observation that does so as a whole.
    """
    ends = data["next", "done"].flatten()[:-1].nonzero().flatten()
    suspects, partly = [], False
    for path in specs.observation.exclude(*specs.reported).leaves():
        before, after = (data[key].unsqueeze(-1).flatten(1) for key in (path, ("next", *path)))
        carried = (after[ends] == before[ends + 1]).all(0)
        jumps = carried & ((after[ends] != before[ends]).sum(0) >= _JUMPS)
        partly |= not carried.all()
        if elements := jumps.nonzero().flatten().tolist():
            suspects.append(f"{show(path)} at {reprlib.repr(elements)}")
    if suspects and partly:
        yield "note", (
            f"Part of each final observation is the next episode's first: {', '.join(suspects)}. "
            "Unless the task carries that over, copy it into the info before the reset."
        )  # fmt: skip


def _values(data: Leaves, specs: EnvSpecs) -> Iterator[Line]:
    varies = False
    for path, spec in specs.observation.exclude(*specs.reported).leaves().items():
        values = torch.cat([data[path], data["next", *path]])
        varies |= bool((values != values[0]).any())
        if isinstance(spec, Bounded) and not (inside := spec.in_range(values)).all():
            yield "note", (
                f"{show(path)} held {values[~inside][0].item():g}, which is outside its space. "
                "Training does not read those bounds, but one of the two is wrong."
            )  # fmt: skip
    if not varies:
        yield "PROBLEM", "The observation never changed, so a policy has nothing to go by."
    gains = [data["next", *path].flatten() for path in specs.reward.leaves() if not is_cost(path)]
    low, high = (value.item() for value in torch.cat(gains).aminmax())
    yield "rewards", f"From {low:g} to {high:g} a step."
    if low == high and {("achieved_goal",), ("desired_goal",)} <= specs.flat.observed.keys():
        yield "note", "Random play met no goal. Train sac, or dqn, with --her."
    elif low == high == 0:
        yield "PROBLEM", (
            "Every reward was 0. If random play never earns one, training will not start either: "
            "reward progress, or begin with easier episodes."
        )  # fmt: skip
    for path in sorted(path for path in specs.reported if path[:-1] == METRICS):
        if data["next", *path][..., 1].any():
            yield (
                "info",
                f"It has {path[-1]}, which is {'scored' if path[-1] == SUCCESS else 'logged'}.",
            )
        elif path[-1] != SUCCESS:
            yield "note", f"No step had info[{path[-1]!r}]."


def _wrappers(env: EnvBase) -> Iterator[Line]:
    with suppress(AttributeError):  # Only Gymnasium's normalisers have these.
        attribute_of(env, "obs_rms")()
        yield "PROBLEM", (
            "NormalizeObservation's statistics are not saved with the policy, and an evaluation "
            "starts with others. Take it out: recipes normalise by themselves."
        )  # fmt: skip
    with suppress(AttributeError):
        attribute_of(env, "return_rms")()
        yield "PROBLEM", (
            "Under NormalizeReward, reported returns drift with its statistics. Take it out: "
            "recipes scale rewards by themselves."
        )  # fmt: skip


def _trials(config: RunConfig, steps: int, batched: BatchedStepper | None) -> Iterator[Line]:
    """Play the same steps again with one thing changed."""

    def trial(*, seed: int = 0, globals_seed: int = 0, actions: int = 0, twin: bool = False) -> Any:
        with seeded(globals_seed), config.make_env(1) as env, config.make_env(1) as second:
            td, beside = env.reset(seed=seed), second.reset(seed=1) if twin else None
            stepper_of(env).random.rng.manual_seed(actions)
            outcomes = []
            for _ in range(steps):
                transition, td = env.step_and_maybe_reset(env.rand_action(td))
                outcomes.append(transition["next"])
                if beside is not None:
                    beside = second.step_and_maybe_reset(second.rand_action(beside))[1]
            return TensorDict.cat(outcomes)

    first = trial()
    if not _same(first, trial()):
        yield "note", (
            "The same seed and actions gave other steps, so --seed will not repeat a run. Call "
            "super().reset(seed=seed), and draw from self.np_random."
        )  # fmt: skip
        return
    if _same(first, trial(actions=1)):
        yield "PROBLEM", f"Other actions gave the same {steps} observations and rewards."
    if unseeded := not _same(first, trial(globals_seed=1)):
        yield "note", "It draws from a global generator, as of np.random. Runs seed those too."
    elif not (batched and batched.driver.shared) and not _same(first, trial(twin=True)):
        yield "PROBLEM", (
            "Stepping a second env changed the first. They share state, such as a list in the "
            "class or the module. Make it in __init__."
        )  # fmt: skip
    if not unseeded and all(_same(first, trial(seed=seed)) for seed in (1, 2)):
        yield "note", (
            f"Other seeds gave the same {steps} steps, so an evaluation may repeat one episode. If "
            "episodes are to differ, draw from self.np_random, and never seed it yourself."
        )  # fmt: skip
    yield from _resume(config, steps, warn_off_replay=unseeded and not batched)


def _resume(config: RunConfig, steps: int, warn_off_replay: bool) -> Iterator[Line]:
    with seeded(0), config.make_env(1) as first, config.make_env(1) as second:
        td = first.reset(seed=0)
        for _ in range(steps + 1):
            td = first.step_and_maybe_reset(first.rand_action(td))[1]
        second.load_state_dict(first.state_dict())
        lost = stepper_of(second).status.lost
        if lost and DIVERGED in lost:
            yield "PROBLEM", (
                f"It is declared replay_safe, but {lost}. Give it state_dict() and "
                "load_state_dict(state) instead."
            )  # fmt: skip
            return
        if lost:
            caveat = " Write those methods: replay_safe needs self.np_random." * warn_off_replay
            yield "resuming", f"Starts new episodes: {lost}.{caveat}"
            return
        outcomes: list[list[Any]] = [[], []]
        for env, rows in zip((first, second), outcomes, strict=True):
            root = td.clone()
            try:
                with seeded(1):  # A checkpoint holds the global generators.
                    for _ in range(steps):
                        transition, root = env.step_and_maybe_reset(env.rand_action(root))
                        rows.append(transition["next"])
            except Exception as error:
                if env is second:
                    error.add_note("That was after a load, so state_dict() leaves something out.")
                raise
    if _same(*map(TensorDict.cat, outcomes)):
        yield "resuming", "Goes on exactly."
    else:
        yield "PROBLEM", (
            "After a save and a load it went on differently, so a resumed run would too. Its "
            "state_dict() leaves something out, or it is not safe to replay."
        )  # fmt: skip


def _same(one: Any, other: Any) -> bool:
    ours, theirs = flatten(one), flatten(other)  # A metric may be a time.
    return all(value.equal(theirs[path]) for path, value in ours.items() if path[:-1] != METRICS)
