"""What every transform must do, wherever it runs."""

import copy

import pytest
import torch

from rlkit._tensordicts import flatten
from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import (
    ActionMask,
    CatFrames,
    CatTensors,
    ClipAction,
    Compose,
    DTypeCast,
    Exclude,
    FlattenObservation,
    FrameSkip,
    GrayScale,
    MapTransform,
    ObservationNorm,
    PreviousAction,
    Rename,
    RescaleAction,
    Resize,
    RewardClipping,
    RewardScaling,
    Select,
    SerialEnv,
    StepCounter,
    ToTensorImage,
    Transform,
    TransformedEnv,
    check_env_specs,
)
from rlkit.specs import Bounded, Composite
from rlkit.training import export_policy, load, save

VIEW, GRID, LEVEL = ("agents", "view"), ("sensors", "grid"), ("sensors", "level")
FLAGS = ["done", "terminated", "truncated"]
ACTIONS = Composite(
    action=Bounded([-2.0, 0.0], [2.0, 10.0]),
    agents=Composite(action=Bounded(0.0, 4.0, (2, 1)), shape=2),
)


class Double(MapTransform):
    def map(self, value):
        return value.mul_(2)


def team(*keys):
    return Rename(list(keys), [("team", key) for key in keys])


STATELESS = {
    "ObservationNorm": ObservationNorm([1.0, 2.0], 0.5, [VIEW, GRID], [VIEW, ("new", "grid")]),
    "rewards": Compose(RewardScaling(1.0, -2.0), RewardClipping(-1.0, 1.5)),
    "RescaleAction": Compose(RescaleAction(action_spec=ACTIONS), ClipAction()),
    "CatTensors": Compose(
        FlattenObservation(-2, in_keys=[GRID]),
        CatTensors([LEVEL, "observation", GRID]),
        CatTensors([VIEW, ("agents", "charge")], ("agents", "all")),
    ),
    "images": Compose(ToTensorImage(), GrayScale(), Resize(3, 2), FlattenObservation(-3)),
    "DTypeCast": Compose(
        DTypeCast(torch.float32, torch.float64), DTypeCast(torch.int64, torch.int8)
    ),
    "Rename": team("observation", "action", "reward", *FLAGS),
    "Rename groups": Compose(
        Rename(["agents", LEVEL, GRID], [("side", "drones"), "level", ("side", "grid")]),
        Rename([("side", "drones", "terminated")], [("side", "drones", "crashed")]),
    ),
    "Select": Select(LEVEL, "observation"),
    "Exclude": Exclude("sensors", "agents", "reward"),
    "ActionMask": Compose(ActionMask("choice", "allowed"), team("choice", "allowed")),
    "user's": Double(["observation", ("agents", "reward")], ["twice", ("agents", "reward")]),
}
STATEFUL = {
    "CatFrames": Compose(CatFrames(3, in_keys=[VIEW, "observation"]), CatFrames(2, -3)),
    "FrameSkip": FrameSkip(2),
    "PreviousAction": PreviousAction(),
    "chain": Compose(
        Rename(["observation", "agents"], ["x", "drones"]),
        CatFrames(2, in_keys="x", padding="constant"),
        StepCounter(),
        FrameSkip(3),
        RescaleAction(),
        team("x", "action", "reward", *FLAGS),
        CatFrames(2, in_keys=[("team", "x")]),
    ),
    "two skips": Compose(CatFrames(2), FrameSkip(2), CatFrames(2, -2), FrameSkip(2)),
}
ALL = STATELESS | STATEFUL


def quick_with(*names):
    """Runs a test with every transform, and marks all but these as slow."""
    cases = [pytest.param(name, marks=[] if name in names else [pytest.mark.slow]) for name in ALL]
    return pytest.mark.parametrize("wrap", cases, indirect=True)


@pytest.fixture(params=ALL)
def wrap(request):
    return lambda env: TransformedEnv(env, copy.deepcopy(ALL[request.param]))


class Spy(Transform):
    def __init__(self):
        super().__init__()
        self.received = []

    def on_action(self, td):
        self.received.append(td.select("action", "choice", ("agents", "action")))
        return td

    def for_inference(self):
        return None


def test_the_specs_hold_and_nothing_strays(wrap, World, run, assert_same):
    env = wrap(World())
    check_env_specs(env, steps=5)
    data = run(env, steps=1)
    assert_same(torch.zeros_like(data[:, 0]), env.fake_tensordict())
    assert not any(group.is_empty() for group in data.values(True) if hasattr(group, "is_empty"))


def test_a_batch_equals_envs_alone_inside_and_outside(wrap, World, run, assert_same):
    alone = torch.stack([run(wrap(World(id))) for id in range(3)])
    members = [lambda id=id: World(id) for id in range(3)]
    assert_same(run(wrap(World())), alone)
    assert_same(run(wrap(SerialEnv(3, members))), alone)
    assert_same(run(SerialEnv(3, [lambda make=make: wrap(make()) for make in members])), alone)


@quick_with("images", "ActionMask", "user's", "chain")
def test_compiled_equals_eager(wrap, World, reacting, assert_same):
    batches = []
    for compile in (False, "strict"):
        env = wrap(World())
        collector = Collector(env, reacting(env), frames_per_batch=24, compile=compile)
        batches.append(next(iter(collector)))
    assert collector._graphs["whole_step"].compiled
    assert_same(*batches)


@pytest.mark.cuda
def test_captured_on_a_gpu_equals_eager_on_the_cpu(wrap, World, reacting, run, assert_same):
    env = wrap(World(device="cuda"))
    collector = Collector(env, reacting(env), frames_per_batch=24, compile="strict")
    assert_same(next(iter(collector)).exclude("collector").cpu(), run(wrap(World())))
    assert collector.captured


@pytest.mark.filterwarnings("error::RuntimeWarning")
@quick_with("ObservationNorm", "RescaleAction", "Rename")  # They hold or make tensors.
def test_a_capture_needs_nothing_from_the_host(wrap, World, reacting, captured_devices):
    env = wrap(World(device="meta"))
    collector = Collector(env, reacting(env), frames_per_batch=9, compile="strict")
    collector._runner.run(3)
    assert (collector.captured, captured_devices) == (True, {"meta"})


def test_no_value_is_read(wrap, World):
    data = wrap(World(device="meta")).rollout(2, break_when_any_done=False)
    assert all(value.is_meta for value in flatten(data).values())


@pytest.mark.parametrize("wrap", [*STATEFUL, "Rename groups"], indirect=True)
def test_a_saved_env_goes_on_mid_episode(wrap, World, reacting, assert_same, tmp_path):
    saved, fresh, used = (
        Collector(env, reacting(env), frames_per_batch=3) for env in [wrap(World()) for _ in "123"]
    )
    for collector in (saved, used, used):
        next(iter(collector))
    save(tmp_path / "run", collector=saved)
    for collector in (fresh, used):
        load(tmp_path / "run", collector=collector)
    for _, expected, *restored in zip(range(3), saved, fresh, used, strict=False):
        for batch in restored:
            assert_same(batch, expected)


def test_the_inference_policy_gives_what_the_env_received(wrap, World, reacting, run, tmp_path):
    spies = [Spy() for _ in range(3)]
    for id, spy in enumerate(spies):
        # A SerialEnv takes no step past an episode's end, so the spy sees only real ones.
        run(wrap(SerialEnv(1, lambda id=id, spy=spy: TransformedEnv(World(id), spy))))
    received = torch.stack([torch.stack(spy.received[:8]) for spy in spies])

    def inference(env):
        collector = Collector(env, reacting(env), frames_per_batch=4)
        next(iter(collector))
        return collector.inference_policy()

    trained, loaded = inference(wrap(World([2, 1]))), inference(wrap(World(0)))
    save(tmp_path / "policy", policy=trained)
    load(tmp_path / "policy", policy=loaded)
    inside = inference(SerialEnv(2, lambda: wrap(World(0))))
    for policy in (trained, loaded, inside):
        data = flatten(run(World(), policy))
        for path, actions in flatten(received).items():
            torch.testing.assert_close(data[path], actions, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", STATELESS)
def test_on_raw_samples_it_gives_what_the_env_would_record(name, World, reacting, run, assert_same):
    env = TransformedEnv(World(), copy.deepcopy(STATELESS[name]))
    raw = run(World(), Collector(env, reacting(env), frames_per_batch=3).inference_policy())
    expected, untouched = run(env), raw.clone()
    for transform in (env.transform, STATELESS[name]):
        for pick in (lambda td: td, lambda td: td.reshape(-1)[3:9], lambda td: td[1, 2]):
            assert_same(transform(pick(raw)), pick(expected))
    assert_same(raw, untouched)


@pytest.mark.parametrize("name", STATEFUL)
def test_transforms_with_a_memory_refuse_samples(name, World, run):
    with pytest.raises(ValueError, match="only works in an env"):
        STATEFUL[name](run(World(), steps=2))


def test_an_inference_policy_traces(World, reacting, assert_same):
    env = TransformedEnv(World(), copy.deepcopy(STATEFUL["chain"]))
    policy = Collector(env, reacting(env), frames_per_batch=3).inference_policy()
    collectors = [
        Collector(World(), policy, frames_per_batch=24, compile=c) for c in (False, "strict")
    ]
    assert_same(*(next(iter(collector)) for collector in collectors))


def test_a_buffer_stores_bytes_and_delivers_floats(World, run):
    raw = run(World(0))
    buffer = ReplayBuffer(LazyTensorStorage(20), batch_size=4, transform=ToTensorImage())
    buffer.extend(raw)
    sample = buffer.sample()
    for key in ("pixels", ("next", "pixels")):
        assert sample[key].equal(raw[key][sample["index"]].permute(0, 3, 1, 2) / 255)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_it_is_exported_with_the_policy(wrap, World, reacting, ending, tmp_path):
    if ending == "onnx":
        pytest.importorskip("onnxscript")
    env, file = wrap(World()), tmp_path / f"policy.{ending}"
    outputs = export_policy(reacting(env), file, env)["outputs"]  # It runs the file and compares.
    actions = {port["name"] for port in outputs if port["role"] == "action"}
    assert actions == {"action", "choice", "agents_action"}
