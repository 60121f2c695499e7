"""Every key layout, over every container and adapter."""

import itertools
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit.envs import (
    Compose,
    DoneGroup,
    EnvPoolEnv,
    FrameSkip,
    GymEnv,
    ParallelEnv,
    PettingZooEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    make_env,
    spawn_seeds,
)
from rlkit.specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from rlkit.testing import (
    CountingEnv,
    CountingGymEnv,
    assert_same,
    check_containers,
    check_rollout,
    check_transform,
)

QUICK = "fork" if sys.platform == "linux" else True
METHOD = "fork" if sys.platform == "linux" else None


def placed(nested, name, make):
    """One entry at the root, or one in each of two groups with shapes of their own."""
    if not nested:
        return Composite({name: make(())})
    deep = Composite({f"other_{name}": make((2, 2))}, shape=(2, 2))
    return Composite({"team": Composite({name: make((5,))}, shape=(5,)), ("deep", "er"): deep})


def layout(observation, action, reward, flags, batch_size=()):
    groups = [
        DoneGroup("team", shape=(5,), terminated="dead"),
        DoneGroup(("deep", "er"), shape=(2, 2)),
    ]
    return CountingEnv(
        (2, 7),
        echo=True,
        root_flags=flags != "groups",
        observation_spec=placed(observation, "seen", lambda shape: Unbounded((*shape, 2))),
        action_spec=placed(action, "push", lambda shape: Categorical(3, shape)),
        reward_spec=placed(reward, "gain", lambda shape: Unbounded((*shape, 1))),
        done_groups=[] if flags == "root" else groups,
        batch_size=batch_size,
    )


NESTINGS = list(itertools.product([False, True], repeat=3))
LAYOUTS = list(itertools.product(NESTINGS, ["root", "groups", "both"], [(), (2,)]))
QUICK_LAYOUTS = (1, 20, 28, 45)  # Each part flat and nested, all flags and both batch sizes.


@pytest.mark.parametrize(
    ("nested", "flags", "batch_size"),
    [
        pytest.param(*each, marks=[pytest.mark.slow] if index not in QUICK_LAYOUTS else [])
        for index, each in enumerate(LAYOUTS)
    ],
    ids=str,
)
def test_every_layout_is_the_same_in_every_container(nested, flags, batch_size):
    make = partial(layout, *nested, flags, batch_size)
    data, env = check_containers(make, steps=12, parallel=QUICK), make()
    done = data["next", "done"].flatten(0, -3)
    assert not (done == done[0]).all(), "episodes should end at different times"
    total = sum(data[key].reshape(*data.shape, -1).sum(-1) for key in env.action_keys)
    for key in env.reward_keys:
        assert data["next", key].reshape(*data.shape, -1)[..., 0].equal(total + 1.0)
    check_transform(lambda: Compose(StepCounter(4), RewardSum()), make, steps=12)


def spread():
    from mpe2 import simple_tag_v4

    return PettingZooEnv(simple_tag_v4.parallel_env(max_cycles=7))


def vector():
    from gymnasium.vector import SyncVectorEnv

    return GymEnv(SyncVectorEnv([partial(CountingGymEnv, (2, 6), echo=True)] * 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("CartPole-v1"),
        lambda: GymEnv("Hopper-v5", info_keys=["x_velocity"]),
        vector,
        lambda: EnvPoolEnv("CartPole-v1", 2),
        lambda: make_env("CartPole-v1", 2, "native"),
        pytest.param(lambda: make_env("Navigation-v0", 2, "native"), marks=pytest.mark.slow),
        spread,
        lambda: SerialEnv(2, partial(layout, False, False, True, "groups")),
    ],
    ids=["gym", "mujoco", "vector", "envpool", "native", "navigation", "pettingzoo", "serial"],
)
def test_every_adapter_is_the_same_in_every_container(make, request):
    # Enough for episodes to end, which in three of them takes at most seven steps.
    steps = 10 if request.node.callspec.id in ("vector", "pettingzoo", "serial") else 24
    check_containers(make, n=2, steps=steps, parallel=QUICK)
    check_transform(lambda: Compose(StepCounter(steps // 2 - 1), RewardSum()), make, steps=steps)


def test_transforms_are_the_same_in_workers():
    transform = lambda: Compose(StepCounter(11), RewardSum())  # noqa: E731
    check_transform(transform, lambda: GymEnv("CartPole-v1"), steps=24, parallel=QUICK)


def test_skipping_frames_leaves_the_reset_noise_where_it_was():
    check_transform(lambda: FrameSkip(2), parallel=QUICK)


def test_batched_members_keep_their_batch_and_their_groups():
    with ParallelEnv(
        2, partial(layout, True, True, True, "both", (32,)), start_method=METHOD
    ) as env:
        data = env.rollout(6, break_when_any_done=False)
        check_rollout(env, data)
    assert (data.batch_size, data["team"].batch_size) == ((2, 32, 6), (2, 32, 6, 5))
    assert data["next", "deep", "er"].batch_size == (2, 32, 6, 2, 2)


def test_four_envs_get_four_repeatable_starts():
    env = make_env("CartPole-v1", 4, "gymnasium")
    first, other, again = (env.reset(seed=seed)["observation"] for seed in (0, 1, 0))
    assert first.equal(again)
    assert len(torch.cat([first, other]).unique(dim=0)) == 8


def test_call_reaches_under_transforms_and_wrappers():
    env = SerialEnv(2, [lambda g=g: TransformedEnv(GymEnv("Pendulum-v1", g=g)) for g in (1.0, 2.0)])
    assert env.call("g") == [1.0, 2.0]
    env.call("set_wrapper_attr", "g", 3.0)
    assert TransformedEnv(env).call("get_wrapper_attr", name="g") == [3.0, 3.0]
    with pytest.raises(TypeError, match="set_wrapper_attr"):
        env.call("g", 4.0)


def test_call_reaches_through_nested_containers():
    make = partial(SerialEnv, 2, lambda: GymEnv("Pendulum-v1"))
    assert SerialEnv(1, make).call("g") == [[10.0, 10.0]]


def test_every_member_is_closed_although_one_fails_to():
    members = [CountingEnv(), CountingEnv()]
    members[0].close = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        SerialEnv(2, iter(members).__next__).close()
    with pytest.raises(RuntimeError, match="closed"):
        members[1].reset()


def test_an_error_names_the_env():
    class Failing(CountingGymEnv):
        def step(self, action):
            raise OSError("unplugged")

    env = SerialEnv(2, [lambda: GymEnv(CountingGymEnv()), lambda: GymEnv(Failing())])
    with pytest.raises(OSError, match=r"(?s)unplugged.*env 1"):
        env.rollout(1)


@pytest.mark.parametrize(
    ("n", "factory", "message"),
    [
        (
            2,
            [CountingEnv, partial(CountingEnv, action_spec=Categorical(3))],
            '"action" is .*n=3.* env 1',
        ),
        (2, [CountingEnv, partial(CountingEnv, batch_size=(2,))], "the batch size is"),
        (3, [CountingEnv], "1 factories for 3"),
        (0, CountingEnv, "at least 1"),
        (2, CountingEnv(), "A factory is a function"),
        (2, CountingGymEnv, "Wrap a Gymnasium env"),
        (2, lambda env=CountingEnv(): env, "same env twice"),  # noqa: B008
    ],
)
def test_unfit_members_are_refused(n, factory, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SerialEnv(n, factory)


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
KINDS = [
    Unbounded,
    partial(Unbounded, dtype=torch.float64),
    partial(Bounded, -2.0, 3.0),
    lambda shape: Bounded(0, 255, shape, torch.uint8),
    partial(Categorical, 4),
    partial(MultiCategorical, 3),
    lambda shape: OneHot(3, (*shape, 3)),
    Binary,
]


@st.composite
def envs(draw):
    """The arguments of a CountingEnv whose entries lie anywhere in a random tree of groups."""
    groups = {(): ()}
    for name in "abc"[: draw(st.integers(0, 3))]:
        parent = draw(st.sampled_from(list(groups)))
        groups[*parent, name] = groups[parent] + draw(shapes)[:1]

    def tree(role):
        spec = Composite()
        for path, shape in list(groups.items())[1:]:
            spec = spec.set(path, Composite(shape=shape))
        for index in range(draw(st.integers(1, 3))):
            path = draw(st.sampled_from(list(groups)))
            shape = groups[path] + draw(shapes)
            leaf = Unbounded((*shape, 1)) if role == "gain" else draw(st.sampled_from(KINDS))(shape)
            spec = spec.set((*path, f"{role}{index}"), leaf)
        return spec

    return {
        "observation_spec": tree("seen"),
        "action_spec": tree("push"),
        "reward_spec": tree("gain"),
        "done_groups": [path for path in list(groups)[1:] if draw(st.booleans())],
        "root_flags": draw(st.booleans()),
        "truncate": draw(st.booleans()),
        "batch_size": draw(shapes),
    }


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(envs())
def test_random_spec_trees_conform(options):
    check_containers(
        partial(CountingEnv, (1, 4), echo=True, **options), n=2, steps=7, parallel=False
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["native", "serial", "gym"]),
    st.lists(st.lists(st.booleans(), min_size=4, max_size=4), max_size=8),
)
def test_random_reset_masks_match_counting_by_hand(kind, masks):
    inner = {
        "native": lambda: CountingEnv(99, batch_size=(2, 2)),
        "serial": lambda: SerialEnv(2, partial(CountingEnv, 99, batch_size=(2,))),
        "gym": lambda: SerialEnv(2, lambda: SerialEnv(2, lambda: GymEnv(CountingGymEnv(99)))),
    }[kind]()
    env, counts = TransformedEnv(inner, StepCounter(), RewardSum()), [0] * 4
    td = env.reset()
    for mask in masks:
        env.step(env.rand_action(td))
        td = env.reset(torch.tensor(mask).view(2, 2))
        counts = [0 if reset else count + 1 for reset, count in zip(mask, counts, strict=True)]
        for key in ("observation", "step_count", "episode_reward"):
            assert td[key].flatten().tolist() == counts
        assert td["is_init"].flatten().tolist() == mask


def test_a_member_alone_is_seeded_by_spawn_seeds():
    batch = make_env("Pendulum-v1", 3, "gymnasium").reset(seed=4)
    assert_same(GymEnv("Pendulum-v1").reset(seed=spawn_seeds(4, 3)[2]), batch[2])
