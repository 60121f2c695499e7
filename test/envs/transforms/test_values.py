"""Each transform against an answer that was reached another way."""

import copy
import math

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.collectors import evaluate
from rlkit.envs import (
    ActionMask,
    CatFrames,
    CatTensors,
    ClipAction,
    Compose,
    DoneGroup,
    DTypeCast,
    EnvBase,
    Exclude,
    FlattenObservation,
    GrayScale,
    GymEnv,
    MapTransform,
    NormalizeAction,
    ObservationNorm,
    Rename,
    RescaleAction,
    Resize,
    RewardClipping,
    RewardScaling,
    Select,
    StepCounter,
    ToTensorImage,
    Transform,
    TransformedEnv,
)
from rlkit.specs import Binary, Bounded, Composite, MultiCategorical, OneHot, Unbounded
from rlkit.testing import CountingEnv

VIEW, GRID, LEVEL = ("agents", "view"), ("sensors", "grid"), ("sensors", "level")
FLAGS = ["done", "terminated", "truncated"]


class Echo(EnvBase):
    """Observes the action that it received."""

    def __init__(self, spec):
        super().__init__(spec, spec)

    def _reset(self, mask):
        return {"observation": self.action_spec.rand()}

    def _step(self, td):
        return {"observation": td["action"], "reward": 0.0}


def received(env, action):
    return env.step(env.reset().set("action", action))["next", "observation"]


def spec_after(spec, transform):
    return TransformedEnv(Echo(spec), transform).observation_spec["observation"]


def test_the_final_observation_is_normalised_too():
    env = TransformedEnv(Echo(Unbounded(1)), StepCounter(1), ObservationNorm(10.0, 2.0))
    data = env.rollout(2, lambda td: td.set("action", torch.tensor([14.0])), False)
    assert data["next", "observation"].tolist() == [[2.0], [2.0]]


def test_affine_maps_and_clipping():
    data = TensorDict(observation=[3], next={"observation": [5], "a": {"reward": [-4.0, 0.5]}})
    assert ObservationNorm(1, 2, standard_normal=False)(data)["observation"].tolist() == [7.0]
    for transform, expected in [
        (RewardScaling(1, 2), [-7, 2]),
        (RewardScaling(1, 2, standard_normal=True), [-2.5, -0.25]),
        (RewardClipping(-1, 0.25), [-1, 0.25]),
        (RewardClipping(clamp_max=0), [-4, 0]),
    ]:
        assert transform(data)["next", "a", "reward"].tolist() == expected


def test_normalisation_is_saved():
    loaded = ObservationNorm(0.0, 1.0)
    loaded.load_state_dict(ObservationNorm(10.0, 2.0).state_dict())
    assert loaded(TensorDict(observation=[14.0]))["observation"].item() == 2


@pytest.mark.parametrize(
    ("spec", "transform", "expected"),
    [
        (
            Bounded([0, 1], [4, math.inf]),
            ObservationNorm(1, -2),
            Bounded([-1.5, -math.inf], [0.5, 0]),
        ),
        (Unbounded(2, torch.int64), ObservationNorm(1, 2), Unbounded(2)),
        (MultiCategorical([3, 5]), ObservationNorm(0, 2), Bounded(0, [1, 2])),
        (Unbounded(1), ObservationNorm(1, 0, standard_normal=False), Unbounded(1)),
        (Unbounded(1), RewardClipping(-1, 2, "observation"), Bounded(-1, 2, 1)),
        (Binary((2, 3)), FlattenObservation(-2), Binary(6)),
        (Bounded(1, 2, 1), CatFrames(2, padding="constant"), Bounded([0, 1], [2, 2])),
        (Unbounded(1, torch.int64), CatFrames(2), Unbounded(2, torch.int64)),
        (Bounded(0, 300, 1), DTypeCast(torch.float32, torch.uint8), Unbounded(1, torch.uint8)),
        (Bounded(0, 3.5, 1), DTypeCast(torch.float32, torch.int8), Bounded(0, 3, 1, torch.int8)),
        (Unbounded(1), DTypeCast(torch.float64, torch.float32), Unbounded(1)),
    ],
)
def test_bounds_follow(spec, transform, expected):
    if isinstance(transform, DTypeCast) and not transform.dtype_out.is_floating_point:
        transform = DTypeCast(transform.dtype_in, transform.dtype_out, "observation")
    assert spec_after(spec, transform) == expected


def test_actions_are_rescaled_exactly_at_the_ends_and_clipped_on_request():
    spec = Bounded([0.1, -3.0, 5.0], [0.7, 1e3, 5.0])
    env = TransformedEnv(Echo(spec), RescaleAction(0, 10))
    assert env.action_spec == Bounded(0, 10, 3)
    assert received(env, torch.zeros(3)).equal(spec.low)
    assert received(env, torch.full((3,), 10.0)).equal(spec.high)
    assert received(env, torch.full((3,), 5.0)).tolist() == pytest.approx([0.4, 498.5, 5])
    with pytest.raises(ValueError, match=r"holds 0\.76\. That is after .*RescaleAction"):
        received(env, torch.full((3,), 11.0))
    clipped = TransformedEnv(env, ClipAction())
    td = clipped.step(clipped.reset().set("action", torch.full((3,), 11.0)))
    assert td["next", "observation"].equal(spec.high)
    assert td["action"].tolist() == [11, 11, 11]
    stored = RescaleAction(action_spec=spec)(TensorDict(action=[0.7, -3.0, 5.0]))
    assert stored["action"].tolist() == [1, -1, 0]


def test_the_extremes_of_a_cast_action_are_accepted():
    env = TransformedEnv(Echo(Bounded(-0.3, 0.3, 1)), DTypeCast(torch.float32, torch.float16))
    for action in (env.action_spec.low, env.action_spec.high):
        assert action.dtype == torch.float16
        assert received(env, action).abs().item() == pytest.approx(0.3, abs=1e-3)


@pytest.mark.parametrize(("padding", "theirs"), [("same", "reset"), ("constant", "zero")])
def test_frames_match_gymnasium(padding, theirs):
    stacked = gymnasium.wrappers.FrameStackObservation(
        gymnasium.make("CartPole-v1"), 3, padding_type=theirs
    )
    rollouts = []
    for env in (
        GymEnv(stacked),
        TransformedEnv(GymEnv("CartPole-v1"), CatFrames(3, padding=padding)),
    ):
        env.set_seed(4)
        rollouts.append(env.rollout(60, break_when_any_done=False))
    assert rollouts[0]["next", "done"].any()
    for key in ("observation", ("next", "observation")):
        assert rollouts[1][key].equal(rollouts[0][key].flatten(1))


def test_a_partial_reset_pads_only_its_rows(World):
    env = TransformedEnv(World([1, 2]), StepCounter(), CatFrames(3, in_keys="step_count"))
    for _ in range(2):
        td = env.step(env.rand_action(env.reset([False, False] if _ else None)))
    assert env.reset([True, False])["step_count"].tolist() == [[0, 0, 0], [0, 1, 2]]
    assert env.step(td.exclude("next"))["next", "step_count"].tolist() == [[0, 0, 1], [1, 2, 3]]


def test_images_match_pillow():
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(4).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    data, gray = TensorDict(pixels=torch.from_numpy(pixels)), image.fromarray(pixels).convert("L")
    np.testing.assert_allclose(
        ToTensorImage()(data)["pixels"], pixels.transpose(2, 0, 1) / 255, 1e-6
    )
    for mode, theirs in [("bilinear", "BILINEAR"), ("area", "BOX"), ("nearest", "NEAREST")]:
        expected = np.array(gray.resize((4, 6), image.Resampling[theirs]), float)[None]
        for dtype, scale in [(torch.uint8, 1), (torch.float32, 255)]:
            chain = Compose(ToTensorImage(dtype=dtype), GrayScale(), Resize(4, 6, mode))
            ours = chain(data)["pixels"]
            assert ours.dtype == dtype
            np.testing.assert_allclose(scale * ours, expected, atol=1.5)


def test_a_white_image_stays_within_its_spec():
    key = "observation"
    chain = Compose(ToTensorImage(key), GrayScale(key), Resize(7, 5, in_keys=key))
    env = TransformedEnv(Echo(Bounded(0, 255, (21, 16, 3), torch.uint8)), chain)
    assert env.observation_spec[key] == Bounded(0, 1, (1, 5, 7))
    assert (received(env, torch.full((21, 16, 3), 255)) == 1).all()
    planes = TensorDict(pixels=torch.full((4, 2, 5), 51, dtype=torch.uint8))
    assert ToTensorImage(channels_last=False)(planes)["pixels"].equal(torch.full((4, 2, 5), 0.2))


def test_tensors_are_joined_in_order_with_their_bounds(World):
    raw = World().reset()
    env = TransformedEnv(World(), CatTensors([LEVEL, "observation"], "x", del_keys=False))
    assert env.observation_spec["x"] == Bounded([0, -1, -1, -1], [8, 1, 1, 1])
    assert env.reset()["x"].equal(torch.cat([raw[LEVEL][:, None], raw["observation"]], 1))
    assert "observation" in env.observation_spec
    td = TransformedEnv(World(), CatTensors(out_key=("agents", "x"))).reset()["agents"]
    assert set(td.keys()) == {"x", "active"}
    assert td["x"].equal(torch.cat([raw["agents", "charge"][..., None], raw[VIEW]], 2))


def test_joining_leaves_out_what_is_only_logged():
    raw = GymEnv("CliffWalking-v1", info_metrics="prob")
    env = TransformedEnv(raw, CatTensors())
    assert env.observation_spec["observation_vector"].shape == (1,)
    assert evaluate(env, episodes=1, cut_at=3)["info", "prob"].item() == 1


def test_select_and_exclude(World):
    def kept(*transforms):
        return set(TransformedEnv(World(), *transforms).observation_spec.leaves())

    assert kept(Select("sensors", VIEW)) == {LEVEL, GRID, VIEW}
    assert kept(ActionMask("choice", "allowed"), Select(VIEW)) == {("allowed",), VIEW}
    assert kept(Exclude("sensors", "agents", "pixels")) == {("observation",), ("allowed",)}
    assert TransformedEnv(World(), Exclude("reward")).reward_keys == [("agents", "reward")]


def test_everything_moves_under_a_team():
    keys = ["observation", "action", "reward", *FLAGS]
    names = ["view", "push", "score", "over", "fell", "late"]
    move = Rename(keys, [("team", name) for name in names])
    envs = [TransformedEnv(GymEnv("CartPole-v1"), StepCounter(14), *t) for t in ([], [move])]
    for env in envs:
        env.set_seed(4)
    flat, nested = (env.rollout(90, break_when_any_done=False) for env in envs)
    assert flat["next", "terminated"].any() & flat["next", "truncated"].any()
    assert set(nested.keys()) == {"team", "step_count", "is_init", "next"}
    assert set(nested["next"].keys()) == {"team", "step_count", *FLAGS}
    for key, name in zip(keys, names, strict=True):
        where = () if key == "action" else ("next",)
        assert nested[*where, "team", name].equal(flat[*where, key])
    assert nested["team", "active"].all()
    assert nested["next", "team", "active"].equal(~flat["next", "done"])


def test_groups_keep_their_shapes_when_they_move(World):
    def groups(*keys):
        env = TransformedEnv(World(), Rename(*keys))
        return {p: shape for p, shape in env.specs.flat.groups.items() if shape and p[0] != "next"}

    assert groups(["agents"], [("a", "b")]) == {("a", "b"): (2,)}
    assert groups([VIEW], [("eyes", "view")]) == {("agents",): (2,), ("eyes",): (2,)}
    assert groups([VIEW, "pixels"], [("eyes", "view"), ("eyes", "all")]) == {("agents",): (2,)}
    assert groups([VIEW], [("agents", "in", "view")]) == {("agents",): (2,), ("agents", "in"): (2,)}
    env = TransformedEnv(World(), Rename([("agents", "done")], [("flags", "over")]))
    assert env.specs.done_groups == (DoneGroup(("flags",), shape=(2,), done="over"),)
    assert env.rollout(2)["next", "flags", "over"][0].flatten().tolist() == [0, 0, 1, 0]


def test_keys_can_be_swapped():
    swapped = Rename(["a", "b"], ["b", "a"])(TensorDict(a=1, b=2))
    assert (swapped["a"], swapped["b"]) == (2, 1)


def test_random_actions_honour_a_mask():
    env = TransformedEnv(GymEnv("Taxi-v4", info_keys="action_mask"), ActionMask())
    env.set_seed(4)
    data = env.rollout(100)
    assert data["action_mask"].dtype == torch.bool
    assert data["action_mask"].gather(1, data["action"][:, None]).all()
    assert len(data["action"].unique()) >= 4


def test_one_hot_actions_honour_a_mask():
    class Masked(EnvBase):
        def _reset(self, mask):
            return {"action_mask": [0, 1, 1]}

        def _step(self, td):
            return {"action_mask": [0, 1, 1], "reward": 0.0}

    env = TransformedEnv(
        Masked(Composite(action_mask=Binary(3, torch.int8)), OneHot(3)), ActionMask()
    )
    assert env.rollout(60)["action"].any(0).tolist() == [False, True, True]


class Collapse(MapTransform):
    def map(self, value):
        return value.sum()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ObservationNorm(0, [1, 0, 1]), ValueError, "divide"),
        (lambda: ObservationNorm(math.nan, 1), ValueError, "finite"),
        (lambda: ObservationNorm([0, 0], 1), ValueError, 'cannot take "observation"'),
        (lambda: ObservationNorm(torch.zeros(3, 3), 1), ValueError, "broadcast"),
        (lambda: ObservationNorm(0, 1, "obs"), KeyError, 'no "obs" among "observation"'),
        (lambda: ObservationNorm(0, 1, "action"), KeyError, 'no "action"'),
        (lambda: ObservationNorm(0, 1, [VIEW, GRID], ["x"]), ValueError, "out key for each"),
        (lambda: ObservationNorm(0, 1, "observation", "reward"), ValueError, "overwrite"),
        (lambda: RewardClipping(), ValueError, "clamp_min"),
        (lambda: RewardClipping(1, 0), ValueError, "in that order"),
        (lambda: RescaleAction(1, 1), ValueError, "below"),
        (lambda: RescaleAction(in_keys="choice"), ValueError, '"choice" is not among'),
        (lambda: ClipAction("choice"), ValueError, '"choice" is not among'),
        (lambda: CatFrames(0), ValueError, "N must"),
        (lambda: CatFrames(2, 0), ValueError, "negative"),
        (lambda: CatFrames(2, padding="zero"), ValueError, "padding"),
        (lambda: CatFrames(2, in_keys=[LEVEL]), ValueError, "no dimension"),
        (lambda: CatFrames(2, in_keys="reward"), KeyError, 'no "reward"'),
        (lambda: CatFrames(2, -2, [VIEW]), ValueError, "shape of its group"),
        (lambda: FlattenObservation(-2, in_keys=[VIEW]), ValueError, "shape of its group"),
        (lambda: FlattenObservation(-4), ValueError, 'cannot take "pixels"'),
        (lambda: CatTensors(["observation", GRID]), ValueError, "cannot join"),
        (lambda: CatTensors([LEVEL], "observation"), ValueError, "overwrite"),
        (lambda: GrayScale(), ValueError, "ToTensorImage"),
        (lambda: Compose(ToTensorImage(), ToTensorImage(dtype=torch.uint8)), ValueError, "lose"),
        (lambda: Resize(0), ValueError, "positive"),
        (lambda: Resize(2, 2, "cubic"), ValueError, "interpolation"),
        (lambda: DTypeCast("float", torch.int8), TypeError, "dtypes"),
        (lambda: DTypeCast(torch.int8, torch.int64, "observation"), ValueError, "expects"),
        (lambda: Select("nothing"), KeyError, 'no "nothing"'),
        (lambda: Exclude("done"), KeyError, 'no "done"'),
        (lambda: Exclude("action"), KeyError, 'no "action"'),
        (lambda: Compose(ActionMask("choice", "allowed"), Exclude("allowed")), KeyError, "both"),
        (lambda: ActionMask("action", "allowed"), ValueError, "discrete action"),
        (lambda: ActionMask("choice", "pixels"), ValueError, "each choice"),
        (lambda: Rename(["a", "b"], ["c"]), ValueError, "one out key"),
        (lambda: Rename("nothing", "x"), KeyError, 'no "nothing"'),
        (lambda: Rename("pixels", "observation"), ValueError, 'at "observation"'),
        (lambda: Rename("pixels", "sensors"), ValueError, "both a tensor and a group"),
        (lambda: Rename("pixels", ("agents", "pixels")), ValueError, "shape of its group"),
        (lambda: Rename("done", "over"), ValueError, "one nested group"),
        (lambda: Rename("done", ("agents", "done")), ValueError, "copy the root's flags over"),
        (lambda: Collapse(), ValueError, "batch dimensions"),
        (lambda: MapTransform(), NotImplementedError, "must define map"),
    ],
)
def test_mistakes_are_refused_when_the_env_is_built(make, error, message, World):
    with pytest.raises(error, match=message):
        TransformedEnv(World(), make())


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (ObservationNorm(0, 1, "obs"), KeyError, 'no "obs"'),
        (Compose(Exclude("reward", ("agents", "reward")), RewardScaling()), KeyError, "in_keys"),
        (RescaleAction(), ValueError, "action_spec"),
        (CatTensors(), ValueError, "in_keys"),
        (CatTensors(["obs"]), KeyError, 'no "obs"'),
        (Select("obs"), KeyError, 'no "obs"'),
        (Rename("pixels", ("agents", "pixels")), ValueError, "shape of its group"),
    ],
)
def test_mistakes_are_refused_on_samples(transform, error, message, World):
    with pytest.raises(error, match=message):
        transform(World().rollout(1))


def test_n_step_sums_may_be_scaled_but_not_shifted_or_clipped():
    sample = TensorDict(next={"reward": [[3.0]], "discount": [[0.5]]}, batch_size=[1])
    assert RewardScaling(scale=2.0)(sample)["next", "reward"].item() == 6
    for transform in (RewardScaling(loc=1.0), RewardClipping(-1, 1)):
        with pytest.raises(ValueError, match="n-step sum"):
            transform(sample)


def test_normalize_action_takes_the_bounds_of_the_env_that_it_joins():
    def reaching(high):
        return CountingEnv(echo=True, action_spec=Bounded(0.0, high, 1))

    def highest_reward(high, transform):
        env = TransformedEnv(reaching(high), copy.deepcopy(transform))
        return env.rollout(1, lambda td: td.set("action", torch.ones(1)))["next", "reward"].item()

    plain, fitted = NormalizeAction(), NormalizeAction(from_data=True)
    TransformedEnv(reaching(torch.inf), plain), TransformedEnv(reaching(torch.inf), fitted)
    fitted.fit(torch.zeros(1), torch.full((1,), 3.0))
    assert highest_reward(5.0, plain) == 1 + 5
    assert highest_reward(torch.inf, fitted) == 1 + 3
    with pytest.raises(ValueError, match="Make a new one"):
        highest_reward(5.0, fitted)


@pytest.mark.parametrize("parent", [Transform, ClipAction, RescaleAction, RewardScaling])
def test_an_on_action_refuses_samples_even_if_it_is_trusted(parent):
    class Halve(parent):
        trusted = True

        def on_action(self, td):
            return td.set("action", td["action"] / 2)

    class Undone(Halve):
        def forward(self, data):
            return data.copy().set("action", data["action"] * 2)

    data = GymEnv("Pendulum-v1").rollout(2)
    with pytest.raises(ValueError, match="cannot be undone"):
        Compose(Halve())(data)
    assert Undone()(data)["action"].equal(2 * data["action"])
