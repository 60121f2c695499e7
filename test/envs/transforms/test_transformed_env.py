import copy

import gymnasium
import pytest
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict

from rlkit.collectors import Collector
from rlkit.envs import (
    CartPoleEnv,
    CatFrames,
    ClipAction,
    Compose,
    EnvPoolEnv,
    FrameSkip,
    GymEnv,
    ObservationNorm,
    PendulumEnv,
    Rename,
    RescaleAction,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    step_mdp,
)
from rlkit.testing import CountingEnv, check_transform


def hooked(**hooks):
    return type("Mine", (Transform,), hooks)()


def column(data, *key):
    return data["next", *key].squeeze(-1).tolist()


def test_nesting_equals_one_chain(World, run, assert_same):
    def parts():
        return [CatFrames(2), RescaleAction(), Rename("action", "push"), StepCounter(4)]

    nested, (a, b, c, d) = World(), parts()
    for transform in parts():
        nested = TransformedEnv(nested, transform)
    chain = TransformedEnv(World(), Compose(a, Compose(b, c)), d)
    assert (len(chain.transform), chain.transform[2], list(chain.transform)) == (4, c, [a, b, c, d])
    assert_same(run(nested), run(chain))


def test_hooks_may_work_in_place(World, run, assert_same):
    def double(self, td, mask=None):
        td["observation"].mul_(2)

    def halve(self, td):
        td["action"].mul_(0.5)
        td["observation"].zero_()

    def copying(key, factor):
        return lambda self, td, mask=None: td.set(key, factor * td[key])

    twice = copying("observation", 2)
    in_place = hooked(on_step=double, on_reset=double, on_action=halve)
    careful = hooked(on_step=twice, on_reset=twice, on_action=copying("action", 0.5))
    envs = [
        TransformedEnv(World(), CatFrames(2, -1, "observation"), t) for t in (in_place, careful)
    ]
    data, expected = map(run, envs)
    assert_same(data, expected)
    doubled = hooked(on_step=double, on_reset=double)(data)
    assert doubled["next", "observation"].equal(2 * data["next", "observation"])
    assert_same(data, expected)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("flag", ["done", "terminated", "truncated"])
def test_a_flag_that_a_hook_sets_ends_the_episode(flag, in_place, World):
    def end(self, td):
        late = td["sensors", "level"].unsqueeze(-1) == 2
        td[flag] = td[flag].logical_or_(late) if in_place else td[flag] | late

    def note(self, td):
        td["reward"] = td["done"].float()

    env = TransformedEnv(World(2), hooked(on_step=end), hooked(on_step=note))
    data = env.rollout(4, break_when_any_done=False)
    ends, kind = [0, 1, 0, 1], "terminated" if flag == "done" else flag
    assert column(data, "done") == column(data, kind) == column(data, "reward") == ends
    assert column(data, "terminated" if kind == "truncated" else "truncated") == [0] * 4
    assert data["next", "agents", kind][:, 1].flatten().tolist() == ends


def test_a_hook_may_turn_a_termination_into_a_truncation_or_lift_it(World):
    def soften(self, td):
        return td.update({"truncated": td["terminated"], "terminated": td["truncated"]})

    def lift(self, td):
        return td.set("truncated", torch.zeros_like(td["truncated"]))

    data = TransformedEnv(World(1), hooked(on_step=soften)).rollout(9)
    assert (column(data, "terminated"), column(data, "truncated")) == ([0] * 4, [0, 0, 0, 1])
    endless = TransformedEnv(PendulumEnv(max_episode_steps=2), hooked(on_step=lift))
    assert len(endless.rollout(5)) == 5


def test_flags_that_a_hook_leaves_out_are_kept():
    forget = hooked(on_step=lambda self, td: td.select("observation", "reward"))
    assert len(TransformedEnv(PendulumEnv(max_episode_steps=2), forget).rollout(5)) == 2


def test_the_episode_ends_when_a_hook_has_ended_the_last_member(World):
    def end_second(self, td):
        td["agents", "truncated"][..., 1, 0] |= td["sensors", "level"] == 1

    data = TransformedEnv(World(2), hooked(on_step=end_second)).rollout(9)
    assert column(data, "agents", "done") == [[0, 1], [1, 1]]
    assert (column(data, "terminated"), column(data, "truncated")) == ([0, 0], [0, 1])


def test_ending_a_renamed_team_ends_the_episode():
    end = hooked(on_step=lambda self, td: td.set(("team", "done"), torch.tensor([True])))
    data = TransformedEnv(PendulumEnv(), Rename("done", ("team", "done")), end).rollout(9)
    assert column(data, "terminated") == [True]


@pytest.mark.parametrize(
    ("hook", "change", "error", "message"),
    [
        ("on_step", lambda td: td.set("x", td["reward"]), KeyError, 'Mine.on_step gave "x"'),
        ("on_step", lambda td: td.exclude("reward"), KeyError, 'Mine.on_step gave no "reward"'),
        ("on_step", lambda td: td.set("reward", td["reward"][0]), ValueError, "unsqueeze"),
        ("on_step", lambda td: td.set("done", td["reward"]), ValueError, "dtype"),
        ("on_step", lambda td: td["reward"], TypeError, "Mine.on_step must return"),
        ("on_reset", lambda td: td.apply(torch.Tensor.double), ValueError, "Mine.on_reset.*dtype"),
        ("on_action", lambda td: td.exclude("action"), KeyError, '"action" is missing'),
        ("transform_specs", lambda specs: None, TypeError, "must return the EnvSpecs"),
    ],
)
def test_wrong_outputs_name_the_hook(hook, change, error, message):
    transform = hooked(**{hook: lambda self, given, *mask: change(given)})
    with pytest.raises(error, match=message):
        TransformedEnv(PendulumEnv(), transform, StepCounter()).rollout(1)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="instance of Transform"):
        TransformedEnv(PendulumEnv(), StepCounter)
    with pytest.raises(TypeError, match="GymEnv"):
        TransformedEnv(gymnasium.make("Pendulum-v1"))
    with pytest.raises(ValueError, match="frame_skip"):
        FrameSkip(0)


def test_only_transforms_that_remember_nothing_of_an_env_are_shared(World):
    counter, clip, norm = StepCounter(), ClipAction(), ObservationNorm(0, 2, "observation")
    first = TransformedEnv(PendulumEnv(), norm, clip, counter)
    TransformedEnv(PendulumEnv(batch_size=2), norm, clip)
    TransformedEnv(World(), norm, copy.deepcopy(clip), copy.deepcopy(counter))
    for transform in (counter, clip):
        with pytest.raises(ValueError, match="another env"):
            TransformedEnv(World(), transform)
    first.close()
    assert column(TransformedEnv(World(0), counter, clip).rollout(9), "step_count") == [1, 2, 3]


def test_a_failed_construction_frees_the_transforms():
    counter = StepCounter(2)
    with pytest.raises(KeyError):
        TransformedEnv(PendulumEnv(), counter, FrameSkip(2), CatFrames(2, in_keys="typo"))
    assert len(TransformedEnv(PendulumEnv(), counter).rollout(9)) == 2


def test_each_transform_has_its_own_seeded_noise():
    draws = []

    def draw(self, td):
        draws.append(torch.rand((), generator=self.rng).item())

    inner = TransformedEnv(PendulumEnv(), hooked(on_step=draw), hooked(on_step=draw))
    env = TransformedEnv(inner, hooked(on_step=draw))
    for seed in (4, 4, 5):
        env.step(env.rand_action(env.reset(seed=seed)))
    assert draws[:3] == draws[3:6]
    assert len(set(draws)) == 6


def test_a_chain_moves_between_devices():
    env = TransformedEnv(PendulumEnv(batch_size=2), CatFrames(2), FrameSkip(2), RewardSum())
    assert env.to("meta").rollout(2, break_when_any_done=False)["observation"].is_meta


def vector(mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "vectorization_mode": "sync"}
    return GymEnv(gymnasium.make_vec("CartPole-v1", 3, **options))


def pool():
    pytest.importorskip("envpool")
    return EnvPoolEnv("CartPole-v1", 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("CartPole-v1"),
        lambda: SerialEnv(3, lambda: GymEnv("CartPole-v1")),
        *(lambda mode=mode: vector(mode) for mode in AutoresetMode),
        pool,
        lambda: CartPoleEnv(batch_size=3),
    ],
    ids=["gym", "serial", *(mode.value for mode in AutoresetMode), "envpool", "native"],
)
@pytest.mark.parametrize("limit", [None, 10])
def test_skipped_steps_match_a_loop_over_the_simulator(make, limit):
    env = TransformedEnv(make(), StepCounter(limit), FrameSkip(4))
    env.set_seed(4)
    data = env.rollout(15, break_when_any_done=False).reshape(-1)
    assert (data["next", "reward"] < 4).any()
    assert (data["observation"][data["is_init"].squeeze(-1)].abs() <= 0.05).all()
    gym = gymnasium.make("CartPole-v1").unwrapped
    for td in data.unbind(0):
        gym.reset()
        gym.state, count, done = td["observation"].double().numpy(), td["step_count"].item(), False
        total = 0
        while total < 4 and not done:
            observation, reward, terminated, *_ = gym.step(td["action"].item())
            total += reward
            done = terminated or count + total == limit
        after = td["next"]
        assert (after["reward"], after["step_count"]) == (total, count + total)
        assert (after["terminated"], after["done"]) == (terminated, done)
        assert after["observation"].tolist() == pytest.approx(observation, abs=1e-4)


def test_a_member_that_ends_within_a_skip_keeps_its_last_step(World):
    def steady(td):
        return td.update(World(2).action_spec.zero())

    raw = World(2).rollout(3, steady)["next", "agents"]
    skipped = TransformedEnv(World(2), FrameSkip(3)).rollout(1, steady)["next", "agents"][0]
    for agent, steps in [(0, 2), (1, 3)]:
        assert skipped["view"][agent].equal(raw["view"][steps - 1, agent])
        assert skipped["reward"][agent].allclose(raw["reward"][:steps, agent].sum())


@pytest.mark.parametrize("skip", [1, 2])
def test_transforms_trace_around_a_simulator(skip, reacting, assert_same):
    batches = []
    for compile in (False, "strict"):
        env = TransformedEnv(
            SerialEnv(2, lambda: GymEnv("Pendulum-v1")),
            StepCounter(5),
            FrameSkip(skip),
            CatFrames(2),
            RescaleAction(),
            Rename(["action", "done"], [("team", "push"), ("team", "over")]),
        )
        env.set_seed(4)
        collector = Collector(env, reacting(env), frames_per_batch=24, compile=compile)
        batches.append(next(iter(collector)))
    assert collector.compiled
    assert_same(*batches)


def test_a_simulator_under_a_frame_skip_is_restored():
    saved, restored = (
        Collector(
            TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(), FrameSkip(2)), frames_per_batch=2
        )
        for _ in range(2)
    )
    next(iter(saved))
    restored.load_state_dict(saved.state_dict())
    assert column(next(iter(restored)), "step_count") == [6, 8]


def inference(env, policy):
    return Collector(env, policy, frames_per_batch=env.batch_size.numel()).inference_policy()


def test_the_inference_policy_runs_by_hand_and_skips_frames():
    def counting(td):
        calls = td.get("calls", torch.zeros(1))
        action = (td["observation"].sum(-1, keepdim=True) + calls) / 10
        return td.update({"action": action, ("next", "calls"): calls + 1})

    chain = [RewardSum(), FrameSkip(2), CatFrames(2), RescaleAction()]
    env = TransformedEnv(PendulumEnv(batch_size=5), *chain)
    policy, td, actions = inference(env, counting), TensorDict(), []
    for value in (1.0, 9.0, 2.0, 9.0):
        td = policy(td.set("observation", torch.tensor([value, 0, 0])))
        actions.append(td["action"].item())
        td = step_mdp(td)
    assert actions == pytest.approx([0.4, 0.4, 0.8, 0.8])


def test_the_inference_policy_explains_wrong_inputs():
    policy = inference(TransformedEnv(PendulumEnv(), CatFrames(2)), lambda td: td)
    with pytest.raises(KeyError, match='"observation" is missing'):
        policy(TensorDict())
    with pytest.raises(ValueError, match="in an env without them"):
        policy(TensorDict(observation=torch.zeros(6)))
    with pytest.raises(KeyError, match='"action" is missing'):
        policy(TensorDict(observation=torch.zeros(3)))


def test_a_native_envs_episodes_do_not_depend_on_what_a_transform_declares():
    class Undeclared(Transform):
        def on_reset(self, td, mask):
            return td

    def make():
        return CountingEnv((2, 5))

    bare, wrapped = make(), TransformedEnv(make(), Undeclared())
    for env in bare, wrapped:
        env.set_seed(0)
    expected, found = (env.rollout(30, break_when_any_done=False) for env in (bare, wrapped))
    assert found["next", "done"].equal(expected["next", "done"])
    check_transform(Undeclared)
