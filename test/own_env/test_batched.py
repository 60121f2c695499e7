"""`TensorVectorEnv` gives the transitions of the same task in `SerialEnv`, or refuses."""

import csv
import re
import warnings
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rlkit.cli import main
from rlkit.collectors import Collector, evaluate
from rlkit.envs import (
    ClipAction,
    FrameSkip,
    GymEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorVectorEnv,
    TransformedEnv,
    VecNorm,
    check_env_specs,
    make_env,
)
from rlkit.envs.base import stepper_of
from rlkit.modules import MLP, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import GAE, TD0Estimator, TD1Estimator
from rlkit.recipes import load_policy
from rlkit.specs import Bounded, Categorical, Unbounded
from rlkit.testing import assert_same, check_rollout
from rlkit.training import Learner, Run

CONVENTIONS = ["on_request", "keeps_final", "loses_final", "loses_final_by_index"]
GAMMA = 0.8
VALUES = torch.tensor([GAMMA**3, GAMMA**2, GAMMA, 1]) / (1 - GAMMA**2)  # Of walking for ever.


@pytest.fixture
def envs():
    return import_module("batched_envs")


def scripted(seed=0):
    """A policy that quits on one step in ten, whatever it sees."""
    generator = torch.Generator().manual_seed(seed)
    return lambda td: td.set("action", (torch.rand(td.shape, generator=generator) < 0.1).long())


def walk(td):
    return td.set("action", torch.zeros(td.shape, dtype=torch.int64, device=td.device))


def serial(envs, limit, count=16):
    return SerialEnv(count, lambda: GymEnv(envs.Single(limit)))


def play(env, steps, policy=None):
    env.set_seed(0)
    return env.rollout(steps, policy or scripted(), break_when_any_done=False)


def as_lost(data):
    """Where the final observation is lost, a terminated step repeats the one before."""
    ended = data["next", "terminated"]
    seen = data["observation"].where(ended, data["next", "observation"])
    return data.set(("next", "observation"), seen)


@pytest.mark.parametrize("name", ["on_request", "keeps_final"])
def test_with_final_observations_it_equals_a_serial_env(envs, name):
    data = play(getattr(envs, name)(16), 40)
    assert_same(data, play(serial(envs, 6), 40))
    assert data["next", "terminated"].any()
    assert data["next", "truncated"].any()


def test_without_them_each_episode_is_truncated_a_step_before_its_limit(envs):
    expected = as_lost(play(serial(envs, 5), 40))
    expected["next", "truncated"] &= ~expected["next", "terminated"]
    assert_same(play(envs.loses_final_by_index(16), 40), expected)


def test_without_resets_by_index_all_are_truncated_together(envs):
    reference, policy = serial(envs, None), scripted()
    reference.set_seed(0)
    rounds = [reference.rollout(5, policy, break_when_any_done=False) for _ in range(8)]
    for each in rounds:
        each["next", "truncated"][:, -1] = each["next", "done"][:, -1] = True
    data = play(envs.loses_final(16), 40)
    assert_same(data.exclude("rlkit", ("next", "rlkit")), as_lost(TensorDict.cat(rounds, 1)))
    for number, each in enumerate(rounds):
        first = each["is_init"].cumsum(1) == 1
        reported = data["next", "rlkit", "first_return"][:, 5 * number + 4]
        assert reported.equal((each["next", "reward"] * first).sum(1))


@pytest.mark.parametrize("name", CONVENTIONS)
def test_it_keeps_the_rules_of_transitions(envs, name):
    env = TransformedEnv(getattr(envs, name)(4), RewardSum())
    check_env_specs(env)
    check_rollout(env, env.rollout(20, break_when_any_done=False))


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_reset_after_every_step_changes_nothing(envs, name, monkeypatch):
    """That is how a GPU is stepped."""

    def data():
        norm = VecNorm(["observation", "reward"])
        return play(TransformedEnv(getattr(envs, name)(3), RewardSum(), norm), 30)

    expected = data()
    monkeypatch.setattr(type(stepper_of(envs.on_request(1))), "always_resets", True)
    assert_same(data(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keeps_final", "loses_final"])
def test_no_step_reads_a_value_back(envs, name):
    """Tensors on the meta device have no values to read."""
    env = TransformedEnv(getattr(envs, name)(4, "meta"), RewardSum(), VecNorm(["observation"]))
    td = env.reset()
    for _ in range(7):
        transition, td = env.step_and_maybe_reset(walk(td))
    assert transition["next", "observation"].is_meta
    assert env.rollout(12, walk, break_when_any_done=False).shape == (4, 12)


def fitted_values(data, estimator, **options):
    """The table that equals its own mean targets."""
    table = torch.nn.Linear(4, 1, bias=False).requires_grad_(False)
    estimate = estimator(gamma=GAMMA, value_network=ValueOperator(table), **options)
    states = data["observation"].flatten(0, 1)
    for _ in range(50):
        targets = estimate(data.clone())["value_target"].flatten()
        table.weight[0] = targets @ states / states.sum(0)
    return table.weight[0]


@pytest.mark.parametrize("estimator", [GAE, TD0Estimator, TD1Estimator])
@pytest.mark.parametrize("name", ["loses_final", "loses_final_by_index"])
def test_values_are_exact_although_final_observations_are_lost(envs, name, estimator):
    data = play(getattr(envs, name)(1), 36, walk)
    torch.testing.assert_close(fitted_values(data, estimator), VALUES, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mistake", ["the next start", "its own state", "a termination"])
def test_the_usual_treatments_would_miss_those_values(envs, mistake):
    data = play(envs.keeps_final(1), 36, walk)
    late, seen = data["next", "truncated"], data["observation"]
    if mistake == "a termination":
        data["next", "terminated"] = late
    else:
        stand_in = seen if mistake == "its own state" else seen.roll(-1, 1)
        data["next", "observation"] = stand_in.where(late, data["next", "observation"])
    assert (fitted_values(data, GAE) - VALUES).abs().max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("dqn", {"frames": 8000, "target_period": 10}),
        # Without exploration after the first steps, longer targets are those of the best policy.
        ("dqn", {"frames": 8000, "n_step": 3, "eps_end": 0.0, "buffer_size": 2000}),
        ("pqn", {"frames": 60_000}),
    ],
)
def test_recipes_learn_the_exact_values(envs, algorithm, changes):
    recipe = import_module(f"rlkit.recipes.{algorithm}")
    options = {"gamma": GAMMA, "normalize_rewards": False, "out": "run", "progress": False}
    recipe.train(recipe.defaults(envs.loses_final, **options, **changes))
    states = TensorDict(observation=torch.eye(4), is_init=torch.ones(4, 1).bool(), batch_size=[4])
    policy = load_policy("run")[0]
    found = {}
    for part in policy.modules():
        if isinstance(part, QValueActor):
            part.register_forward_hook(lambda _, __, td: found.update(q=td["action_value"]))
    policy(states)
    torch.testing.assert_close(found["q"][:, 0], VALUES, rtol=0, atol=0.03)


@pytest.mark.parametrize("name", CONVENTIONS)
def test_an_evaluation_plays_whole_episodes(envs, name):
    result = evaluate(getattr(envs, name)(2), walk, 4, seed=0)
    assert (result["length"].tolist(), result["return"].tolist()) == ([6] * 4, [2.0] * 4)
    ours = evaluate(getattr(envs, name)(16), scripted(), 64, seed=0)
    assert_same(ours, evaluate(serial(envs, 6), scripted(), 64, seed=0))


def test_training_reports_no_episode_that_a_round_cut_short(envs, tiny):
    config = tiny("ppo", envs.loses_final)
    env = TransformedEnv(envs.loses_final(16), RewardSum())
    collector = Collector(env, scripted(), frames_per_batch=16 * 5, total_frames=16 * 5)
    unused = torch.nn.Linear(1, 1)
    learner = Learner(unused, torch.optim.Adam(unused.parameters()))
    with Run(config) as run:
        (batch,) = run.batches(collector, learner)
    first = batch["is_init"].cumsum(1) == 1
    assert not first.all()
    (row,) = csv.DictReader(Path(config.out, "metrics.csv").read_text().splitlines())
    assert int(float(row["episodes"])) == 16
    assert float(row["train_return"]) == pytest.approx((batch["next", "reward"] * first).sum() / 16)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("LosesFinal", {}, ValueError, "How does LosesFinal reset"),
        ("OnRequest", {"autoreset": False}, ValueError, "reset_rows="),
        ("LosesFinal", {"autoreset": True}, ValueError, "timed out in env 0 at step 6 .* lost"),
        ("LosesFinal", {"autoreset": True, "time_limit": 7}, ValueError, "before the time_limit"),
        (
            "KeepsFinal",
            {"final_key": "last"},
            KeyError,
            r"without 'last' in its info, .*'final_obs'",
        ),
        ("LosesFinal", {"autoreset": True, "timeout_key": "late"}, KeyError, "only .'time_outs'"),
        ("KeepsFinal", {"num_envs": 3}, ValueError, "has 2 envs"),
        ("KeepsFinal", {"observation_keys": ["policy"]}, KeyError, 'observes no "policy"'),
        ("KeepsFinal", {"action_spec": spaces.Discrete(2, start=1)}, ValueError, "start at 0"),
    ],
)
def test_what_is_undeclared_or_untrue_is_refused(envs, kind, options, error, message):
    with pytest.raises(error, match=message):
        play(TensorVectorEnv(getattr(envs, kind)(2), **options), 8, walk)


def test_a_goal_that_was_achieved_must_not_be_lost(envs):
    simulator = envs.LosesFinal(2)
    simulator.observe = lambda: {"achieved_goal": envs.LosesFinal.observe(simulator)}
    env = TensorVectorEnv(simulator, autoreset=True, time_limit=6)
    assert play(env, 8, walk)["next", "truncated"].sum() == 2
    with pytest.raises(ValueError, match="lost the goal"):
        env.step(env.reset().set("action", torch.tensor([1, 0])))


def test_an_env_that_has_ended_must_be_reset(envs):
    env = envs.keeps_final(2)
    td = env.step(env.reset().set("action", torch.tensor([1, 0])))
    with pytest.raises(RuntimeError, match="have ended"):
        env.step(td)


def test_cutting_an_episode_short_needs_a_reset_by_index(envs):
    with pytest.raises(ValueError, match="cannot reset single envs"):
        play(make_env(envs.keeps_final, 2, max_episode_steps=3), 8, walk)
    simulator = envs.KeepsFinal(16)
    env = TensorVectorEnv(simulator, final_key="final_obs", reset_rows=envs.by_index(simulator))
    expected = play(TransformedEnv(serial(envs, 6), StepCounter(4)), 30)
    assert_same(play(TransformedEnv(env, StepCounter(4)), 30), expected)


@pytest.mark.parametrize("name", CONVENTIONS)
def test_under_a_frame_skip_steps_stay_true(envs, name):
    data = play(TransformedEnv(getattr(envs, name)(16), FrameSkip(2)), 30)
    before, after = data["observation"].argmax(-1), data["next", "observation"].argmax(-1)
    once = torch.tensor([1, 2, 3, 2])
    whole, late = ~data["next", "done"][..., 0], ~data["next", "terminated"][..., 0]
    assert (after == once[once[before]])[whole].all()
    assert ((after == once[once[before]]) | (after == once[before]))[late].all()


class Robot:
    """Has several observations and actions, and a `seed` method."""

    single_action_space = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))
    single_observation_space = spaces.Dict(mode=spaces.Discrete(3))
    fault = 0.0

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        policy = {"joints": torch.zeros(3, 2).double(), "camera": torch.zeros(3, 4, 4).byte()}
        others = {"mode": torch.ones(3).int(), "action": torch.zeros(3, 2), "critic": torch.ones(3)}
        return TensorDict(policy=policy, **others, batch_size=[3])

    def step(self, action):
        never = torch.zeros(3)
        return self.reset().set("action", action["arm"]), action["grip"] + self.fault, never, {}


def test_observations_and_actions_may_be_nested():
    keys = ["policy", "mode", "action"]
    env = TensorVectorEnv(Robot(), autoreset=True, timeout_key=None, observation_keys=keys)
    assert env.observation_spec.leaves() == {
        ("policy", "joints"): Unbounded(2),
        ("policy", "camera"): Bounded(0, 255, (4, 4), torch.uint8),
        ("mode",): Categorical(3),
        ("observed_action",): Unbounded(2),
    }
    env.set_seed(7)
    data = env.rollout(4)
    check_rollout(env, data)
    assert data["next", "observed_action"].equal(data["action", "arm"])
    assert data["next", "reward"][..., 0].equal(data["action", "grip"].float())
    assert env.simulator.seeded == 7
    with pytest.raises(ValueError, match="outside"):
        env.step(env.rand_action(env.reset()).set(("action", "arm"), torch.full((3, 2), 2.0)))
    env.simulator.fault = torch.nan
    with pytest.raises(ValueError, match='"reward" from Robot is not finite'):
        env.rollout(1)


def test_a_simulator_in_numpy_is_sent_elsewhere():
    simulator = SimpleNamespace(reset=lambda: np.zeros((2, 3)), step=None)
    with pytest.raises(TypeError, match="use GymEnv"):
        TensorVectorEnv(simulator, autoreset=True, action_spec=Unbounded(1))


def test_a_compiled_collector_agrees(envs):
    def batch(compile):
        torch.manual_seed(0)
        env = TransformedEnv(envs.loses_final(4), RewardSum())
        env.set_seed(0)
        actor = QValueActor(MLP(4, 2), env.action_spec)
        return next(iter(Collector(env, actor, frames_per_batch=48, compile=compile)))

    assert_same(batch("strict"), batch(False), tolerance=1e-5)


def test_declared_state_resumes_exactly_and_any_other_starts_anew(envs):
    first, second = (Collector(envs.saved(8), frames_per_batch=24) for _ in range(2))
    for each in first, second:  # As a run does, before it loads.
        each.env.set_seed(0)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    for _ in range(3):
        assert_same(next(iter(second)), next(iter(first)))
    assert (first.env.simulator.seeds, second.env.simulator.seeds) == ([0], [])

    first, second = (Collector(envs.loses_final(8), frames_per_batch=24) for _ in range(2))
    first.env.set_seed(0)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="LosesFinal has no state_dict"):
        assert next(iter(second))["is_init"][:, 0].all()
    assert second.env.simulator.seeds not in ([], [0])


@pytest.mark.parametrize(
    ("algorithm", "name"), [("ppo", "loses_final"), ("dqn", "keeps_final"), ("sac", "on_request")]
)
def test_recipes_take_it_by_name(envs, train, algorithm, name):
    summary = train(algorithm, f"batched_envs:{name}", num_envs=4, seed=3)
    assert (summary["frames"], summary["backend"]) == (64, "native")
    assert load_policy(summary["out"])[0].predict(torch.eye(4)[0]) in (0, 1)


def test_evaluations_take_turns_at_a_simulator_that_exists_once(envs, train):
    with pytest.warns(UserWarning, match="such as an evaluation's, has reset"):
        summary = train("ppo", envs.only_one, num_envs=4, frames=192, curve_points=3)
    assert (summary["frames"], envs.ONLY.closed) == (192, False)
    assert_same(play(envs.only_one(16), 20), play(envs.loses_final(16), 20))


def test_closing_closes_the_simulator(envs):
    with envs.on_request(2) as env:
        assert not env.simulator.closed
    assert env.simulator.closed


@pytest.mark.parametrize(
    ("name", "resuming"), [("saved", "Goes on exactly"), ("only_one", "is shared")]
)
def test_the_check_passes_it(name, resuming, capsys):
    main(["check", f"batched_envs:{name}", "--steps", "100"])
    assert resuming in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ('{"final_key": "final"}', "Nothing was found"),
        ('{"time_limit": 5}', "truncates episodes on step 4"),
        ('{"final_key": "same"}', "is what Drifts.step returns"),
        ('{"final_key": "copy"}', "PROBLEM      The last observation"),
        ('{"autoreset": false}', "PROBLEM      The last observation"),
        ('{"time_limit": 3}', "PROBLEM      An episode ran 5 steps"),
    ],
)
def test_the_check_finds_a_declaration_that_is_untrue(options, verdict, capsys):
    status = main(["check", "batched_envs:drifts", "--steps", "30", "--env-kwargs", options])
    assert verdict in "".join(capsys.readouterr())
    assert bool(status) == (options not in ('{"final_key": "final"}', '{"time_limit": 5}'))


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ('{"final_key": "final"}', None),
        ('{"final_key": "copy"}', "PROBLEM      The last observation"),
        ('{"autoreset": false}', "note         The last observation"),
    ],
)
def test_the_check_needs_no_time_outs_for_that(options, verdict, capsys):
    main(["check", "batched_envs:falls", "--steps", "100", "--env-kwargs", options])
    out = capsys.readouterr().out
    assert verdict in out if verdict else not ("last observation" in out or "could not" in out)


@pytest.mark.parametrize("view", ["true", "false"])
def test_the_check_names_the_part_of_a_final_observation_that_was_reset(view, capsys):
    main(["check", "batched_envs:coasts", "--steps", "40", "--env-kwargs", f'{{"view": {view}}}'])
    out = " ".join(capsys.readouterr().out.split())
    named = re.findall(r"the next episode's first: (.*?)\. Unless", out)
    assert named == (['"motion" at [0]'] if view == "true" else [])
    assert "played 40 steps" in out


def test_the_check_says_what_it_could_not_test(capsys):
    options = '{"final_key": "copy"}'
    main(["check", "batched_envs:drifts", "--steps", "4", "--env-kwargs", options])
    assert "could not show whether it resets" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["ends_twice", "keeps_final"])
def test_the_check_notes_time_outs_that_terminate(name, capsys):
    main(["check", f"batched_envs:{name}", "--steps", "600"])
    assert ("was also terminated" in capsys.readouterr().out) == (name == "ends_twice")


def test_an_error_of_the_simulator_names_the_shape_of_its_actions(envs):
    env = TensorVectorEnv(envs.KeepsFinal(2), final_key="final_obs", action_spec=Categorical(2, 3))
    with pytest.raises(RuntimeError, match=r"KeepsFinal.step, on actions of shape \(2, 3\)"):
        env.rollout(1)


def test_an_evaluation_warns_of_a_time_limit_that_is_too_low(envs):
    with pytest.warns(UserWarning, match="past its time_limit of 4"):
        result = evaluate(
            TensorVectorEnv(envs.LosesFinal(2), autoreset=True, time_limit=4), walk, 2
        )
    assert result["length"].tolist() == [6, 6]


def test_what_makes_the_batch_is_held_to_its_size(envs):
    with pytest.raises(TypeError, match="wraps it in TensorVectorEnv"):
        make_env(envs.KeepsFinal, 2)
    with pytest.raises(ValueError, match="was asked for num_envs=2"):
        make_env(lambda num_envs: envs.keeps_final(3), 2)
    with pytest.raises(ValueError, match="Leave out num_workers"):
        make_env(envs.keeps_final, 2, num_workers=2)


@contextmanager
def waits(mode="warn"):
    """Holds a warning for each time that the host waits for the GPU."""
    found = []
    torch.cuda.set_sync_debug_mode(mode)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing")
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]


@pytest.mark.cuda
@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_gpu_gives_the_same_steps(envs, name):
    policy = scripted()

    def on_the_host(td):
        return td.set("action", policy(td.cpu())["action"].cuda())

    ours = play(getattr(envs, name)(16, "cuda"), 30, on_the_host)
    assert_same(ours.cpu(), play(getattr(envs, name)(16), 30))
    assert_same(play(getattr(envs, name)(16, "cuda").to("cpu"), 30), ours.cpu())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["keeps_final", "loses_final"])
def test_no_step_waits_for_the_gpu(envs, name):
    env = TransformedEnv(getattr(envs, name)(64, "cuda"), RewardSum())
    td = env.reset(seed=0)
    with waits("error"):
        env.step(walk(td))
        for _ in range(20):
            transition, td = env.step_and_maybe_reset(walk(td))
    assert transition["next", "observation"].is_cuda


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_collector_waits_on_a_step_only_for_indices(envs, name, compile):
    def count(steps):
        norm = VecNorm(["observation", "reward"])
        env = TransformedEnv(getattr(envs, name)(64, "cuda"), ClipAction(), RewardSum(), norm)
        actor = StochasticActor(MLP(4, 2), env.action_spec).cuda()
        batches = iter(Collector(env, actor, frames_per_batch=64 * steps, compile=compile))
        next(batches), next(batches)
        with waits() as found:
            next(batches)
        return found

    short, long = count(10), count(30)
    assert len(long) - len(short) == (20 if name in CONVENTIONS[::3] else 0), long


@pytest.mark.cuda
def test_bounded_actions_do_not_wait_for_the_gpu():
    x, never = torch.zeros(8, 2, device="cuda"), torch.zeros(8, device="cuda")
    simulator = SimpleNamespace(reset=lambda: x, step=lambda a: (a, never, never, never, {}))
    env = TensorVectorEnv(simulator, autoreset=True, action_spec=Bounded(-1.0, 1.0, 2))
    env = TransformedEnv(env, ClipAction())
    td = env.reset()
    with waits("error"):
        transition, _ = env.step_and_maybe_reset(td.set("action", x + 3))
    assert (transition["next", "observation"] == 1).all()


@pytest.mark.cuda
def test_on_a_gpu_a_lost_observation_stops_a_batch_and_a_loop(envs):
    env = TensorVectorEnv(envs.LosesFinal(4, "cuda"), autoreset=True)
    with pytest.raises(ValueError, match="lost the final observation"):
        next(iter(Collector(env, walk, frames_per_batch=4 * 6)))

    def loop():
        td = env.reset()
        for _ in range(8):
            td = env.step_and_maybe_reset(walk(td))[1]
            torch.cuda.synchronize()

    with pytest.raises(ValueError, match="lost the final observation"):
        loop()


@pytest.mark.cuda
@pytest.mark.parametrize(("algorithm", "name"), [("ppo", "loses_final"), ("dqn", "keeps_final")])
def test_a_recipe_learns_on_a_gpu(envs, algorithm, name):
    recipe = import_module(f"rlkit.recipes.{algorithm}")
    size = (
        {"frames": 20_000, "num_envs": 64, "steps": 16} if algorithm == "ppo" else {"frames": 4000}
    )
    config = recipe.defaults(getattr(envs, name), device="cuda", out="run", progress=False, **size)
    assert recipe.train(config)["eval_return"] >= 2
