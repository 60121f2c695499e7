import json
import math
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlkit.cli import main
from rlkit.collectors import Collector
from rlkit.envs import (
    ActionMask,
    CatFrames,
    CatTensors,
    ClipAction,
    FrameSkip,
    GrayScale,
    GymEnv,
    NavigationEnv,
    RescaleAction,
    Resize,
    RewardSum,
    SerialEnv,
    StepCounter,
    ToTensorImage,
    TransformedEnv,
    VecNorm,
)
from rlkit.envs.base import scoring
from rlkit.modules import (
    MLP,
    Actor,
    Distribution,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    QValueActor,
    StochasticActor,
)
from rlkit.recipes import load_policy, ppo
from rlkit.training import export_policy
from rlkit.training.export import formats
from rlkit.training.export.gamma import PlainGamma

# Knows a file only by its description, and replays the recorded steps in three batch sizes.
CONSUMER = """
import json, pathlib, sys
sys.modules.update(rlkit=None, tensordict=None)
import numpy as np

def open_onnx(file):
    import onnxruntime
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_outputs()]
    assert {each.shape[0] for each in session.get_inputs()} == {"batch"}
    text = session.get_modelmeta().custom_metadata_map["rlkit.json"]
    return lambda given: dict(zip(names, session.run(None, given))), text

def open_pt2(file):
    import torch
    extra = {"rlkit.json": ""}
    module = torch.export.load(file, extra_files=extra).module()
    def run(given):
        results = module(**{name: torch.from_numpy(value) for name, value in given.items()})
        return {name: value.numpy() for name, value in results.items()}
    return run, extra["rlkit.json"]

for file in map(pathlib.Path, sys.argv[1:]):
    run, text = globals()["open_" + file.suffix[1:]](file)
    ports, data = json.loads(text), dict(np.load(file.with_suffix(".npz")))
    for rows in ([1], [0, 1, 2], [2, 0, 1] * 11):
        state = {
            port["name"]: np.zeros([len(rows), *port["shape"]], port["dtype"])
            for port in ports["inputs"] if port["role"] == "state"
        }
        for step in range(data["is_init"].shape[1]):
            read = lambda port: data[".".join(port["key"])][rows, step]
            given = {p["name"]: read(p) for p in ports["inputs"] if p["role"] != "state"}
            results = run(given | state)
            state = {name: results["next_" + name] for name in state}
            for port in ports["outputs"]:
                if port["role"] == "action":
                    pair = results[port["name"]], read(port)
                    np.testing.assert_allclose(*pair, 1e-4, 1e-4, err_msg=file.name, strict=True)
    print(file.name)
"""


class Sensors(gymnasium.Env):
    observation_space = spaces.Dict(
        pixels=spaces.Box(0, 255, (12, 12, 3), np.uint8),
        arm=spaces.Dict(angle=spaces.Box(-9, 9, (2,)), speed=spaces.Box(-9, 9, (1,))),
        legal=spaces.MultiBinary(5),
    )

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(5, start=-2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        draw = self.np_random
        arm = {"angle": draw.uniform(-9, 9, 2), "speed": draw.uniform(-9, 9, 1)}
        seen = {"pixels": draw.integers(256, size=(12, 12, 3)), "arm": arm}
        seen["legal"] = draw.permutation([0, 0, 0, 1, 1])
        return seen, float(np.sum(action)), draw.random() < 0.2, False, {}


def pendulums():
    return SerialEnv(3, lambda: GymEnv("Pendulum-v1", max_episode_steps=5))


def sensors():
    return SerialEnv(3, lambda: GymEnv(Sensors()))


ARM = [("arm", "angle"), ("arm", "speed")]


def normalised():
    env = TransformedEnv(pendulums(), RescaleAction(), RewardSum(), StepCounter(), VecNorm())
    return pendulums, env, StochasticActor(MLP(3, 2, [8]), env.action_spec), ["observation"]


def clipped():
    env = TransformedEnv(pendulums(), ClipAction())
    actor = StochasticActor(MLP(3, 1, []), env.action_spec, "normal", log_std_init=0.0)
    nn.init.constant_(next(actor.parameters()), 4.0)
    return pendulums, env, actor, ["observation"]


def noisy():
    env = pendulums()
    noise = OrnsteinUhlenbeckProcessModule(env.action_spec)
    policy = TensorDictSequential(Actor(MLP(3, 1, [8]), env.action_spec), noise)
    return pendulums, env, policy, ["observation"]


def masked():
    env = TransformedEnv(sensors(), CatTensors(ARM, "arm_state"), ActionMask(mask_key="legal"))
    actor = StochasticActor(
        MLP(3, 5, [8]), env.action_spec, in_keys=["arm_state"], action_mask_key="legal"
    )
    return sensors, env, actor, ["arm_angle", "arm_speed", "legal"]


def pixels():
    eyes = ToTensorImage(), GrayScale(), Resize(6), CatFrames(3, dim=-3, in_keys=["pixels"])
    env = TransformedEnv(sensors(), *eyes)
    net = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.Flatten(), nn.LayerNorm(64))
    actor = QValueActor(net.append(nn.Linear(64, 5)), env.action_spec, in_keys=["pixels"])
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec))
    return sensors, env, policy, ["pixels", "is_init", "transform_state_3_frames_0"]


def recurrent():
    env = TransformedEnv(pendulums(), VecNorm(), CatFrames(2))
    head = Actor(MLP(8, 1, []), env.action_spec, in_keys=["features"])
    policy = TensorDictSequential(LSTMModule(6, 8, num_layers=2), head)
    states = ["recurrent_state_h", "recurrent_state_c", "transform_state_1_frames_0"]
    return pendulums, env, policy, ["observation", "is_init", *states]


def skipping():
    env = TransformedEnv(pendulums(), FrameSkip(2))
    head = Actor(MLP(8, 1, []), env.action_spec, in_keys=["features"])
    return pendulums, env, TensorDictSequential(GRUModule(3, 8), head), None


def agents():
    def make():
        return NavigationEnv(batch_size=(3,), max_episode_steps=5)

    env, key = make(), ("agents", "observation")
    memory = GRUModule(env.observation_spec[key].shape[-1], 8, in_key=key, out_key=("agents", "x"))
    head = StochasticActor(MLP(8, 4, []), env.action_spec, in_keys=[("agents", "x")])
    inputs = ["agents_observation", "is_init", "agents_recurrent_state"]
    return make, env, TensorDictSequential(memory, head), inputs


def several_actions():
    def make():
        space = spaces.Dict(
            grip=spaces.MultiBinary(2),
            gear=spaces.MultiDiscrete([2, 3]),
            push=spaces.Box(0, 3, (1,)),
        )
        return SerialEnv(3, lambda: GymEnv(Mute(space)))

    class Mute(Sensors):
        def step(self, action):
            return super().step(0)

    env = make()
    actor = StochasticActor(MLP(3, 9, [8]), env.action_spec, in_keys=ARM)
    return make, env, actor, ["arm_angle", "arm_speed"]


def distributional():
    env = sensors()
    actor = QValueActor(MLP(3, 15, [8]), env.action_spec, in_keys=ARM, support=torch.arange(3.0))
    return sensors, env, actor, ["arm_angle", "arm_speed"]


QUICK = [normalised, masked]
MORE = [recurrent, pixels, agents, clipped, noisy, skipping, several_actions, distributional]


def play(env, policy):
    env.set_seed(1)
    with scoring(env):
        return env.rollout(12, policy, break_when_any_done=False)


def record(data, file):
    np.savez(file.with_suffix(".npz"), **{k: v.numpy() for k, v in data.flatten_keys().items()})


def consume(files):
    done = subprocess.run([sys.executable, "-c", CONSUMER, *files], capture_output=True, text=True)
    assert done.stdout.split() == [file.name for file in files], done.stderr


@pytest.mark.parametrize(
    ("cases", "ending"),
    [
        pytest.param(QUICK, "pt2", id="pt2"),
        pytest.param([recurrent], "onnx", id="onnx"),
        pytest.param(MORE, "pt2", id="more pt2", marks=pytest.mark.slow),
        pytest.param(QUICK + MORE, "onnx", id="all onnx", marks=pytest.mark.slow),
    ],
)
def test_a_process_without_rlkit_takes_the_same_actions(cases, ending, tmp_path):
    if ending == "onnx":
        pytest.importorskip("onnxscript")
    files = [tmp_path / f"{case.__name__}.{ending}" for case in cases]
    for case, file in zip(cases, files, strict=True):
        raw, env, policy, inputs = case()
        collector = Collector(env, policy, frames_per_batch=60)
        next(iter(collector))
        description = export_policy(collector.inference_policy(), file)
        assert inputs in (None, [port["name"] for port in description["inputs"]])
        data = play(raw(), collector.inference_policy())
        assert data["is_init"][:, 1:].any()
        if inputs and "reward" in env.specs.reward:  # As in the env that it was trained in.
            torch.testing.assert_close(data["next", "reward"], play(env, policy)["next", "reward"])
        if raw is sensors:  # Its actions start at -2.
            data["action"] -= 2
        record(data, file)
    consume(files)


def test_a_bare_actor_takes_the_transforms_of_its_env_and_stays_as_it_was(tmp_path):
    _, env, actor, _ = normalised()
    env.rollout(30, break_when_any_done=False)
    generator = torch.get_rng_state()
    export_policy(actor, tmp_path / "new" / "a.pt2", env)
    assert generator.equal(torch.get_rng_state())
    assert (actor.training, env.training, next(actor.parameters()).requires_grad) == (True,) * 3
    seen = env.eval().reset(seed=0)
    raw = pendulums().reset(seed=0)["observation"]
    module = torch.export.load(tmp_path / "new" / "a.pt2").module()
    torch.testing.assert_close(module(observation=raw)["action"], 2 * actor(seen)["action"])
    with zipfile.ZipFile(tmp_path / "new" / "a.pt2") as archive:
        pickled = [each for each in archive.infolist() if each.filename.endswith((".pt", ".pkl"))]
        assert not any(each.file_size for each in pickled)


@pytest.mark.cuda
def test_a_policy_on_a_gpu_is_exported_for_the_cpu(tmp_path):
    _, env, actor, _ = normalised()
    env.to("cuda").rollout(30, actor.cuda(), break_when_any_done=False)
    export_policy(actor, tmp_path / "a.pt2", env)
    seen, raw = env.eval().reset(seed=0), pendulums().reset(seed=0)["observation"]
    action = torch.export.load(tmp_path / "a.pt2").module()(observation=raw)["action"]
    torch.testing.assert_close(action, 2 * actor(seen)["action"].cpu())


def test_the_description_lists_every_input_and_output(tmp_path):
    env = sensors()
    head = QValueActor(MLP(4, 5, []), env.action_spec, in_keys=["features"])
    policy = TensorDictSequential(GRUModule(2, 4, in_key=ARM[0]), head)
    description = export_policy(policy, tmp_path / "a.pt2", env)
    assert (description["format"], description["version"]) == ("rlkit-policy", 1)
    assert [list(port.values()) for port in description["inputs"] + description["outputs"]] == [
        ["arm_angle", ["arm", "angle"], "observation", [2], "float32"],
        ["is_init", ["is_init"], "is_init", [1], "bool"],
        ["recurrent_state", ["recurrent_state"], "state", [1, 4], "float32"],
        ["action", ["action"], "action", [], "int64"],
        ["next_recurrent_state", ["next", "recurrent_state"], "state", [1, 4], "float32"],
    ]


def torque(function):
    return TensorDictModule(function, in_keys=["observation"], out_keys=["action"])


@pytest.mark.parametrize("ending", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_policy_may_draw_noise(ending, tmp_path):
    if ending == "onnx":
        pytest.importorskip("onnxscript")
    file = tmp_path / f"a.{ending}"
    export_policy(torque(lambda seen: torch.rand_like(seen[:, :1])), file, pendulums())
    assert file.exists()


class Beta(Distribution):
    """torch checks the arguments of its distributions, which reads their values."""

    num_params = 2

    def __init__(self, a, b, low, high):
        self.unit = torch.distributions.Beta(1 + a.exp(), 1 + b.exp())
        self.low, self.span = low, high - low

    def draw(self, random=True):
        action = self.low + self.span * (self.unit.rsample() if random else self.unit.mean)
        return action, self.log_prob(action)

    def log_prob(self, action):
        return (self.unit.log_prob((action - self.low) / self.span) - self.span.log()).sum(-1)


@pytest.mark.parametrize("ending", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_policy_may_use_the_distributions_of_torch(ending, tmp_path, monkeypatch):
    # Importing TorchRL, as other tests do, turns validation off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    if ending == "onnx":
        pytest.importorskip("onnxscript")
    env, net, seen = pendulums(), MLP(3, 2, []), torch.randn(4, 3)
    file = tmp_path / f"a.{ending}"
    described = export_policy(StochasticActor(net, env.action_spec, Beta), file, env)
    assert [port["name"] for port in described["inputs"]] == ["observation"]
    if ending == "pt2":
        a, b = (1 + net(seen).exp()).chunk(2, -1)
        found = torch.export.load(file).module()(observation=seen)["action"]
        torch.testing.assert_close(found, 4 * a / (a + b) - 2)
    with pytest.raises(ValueError, match="concentration"):
        torch.distributions.Beta(-1.0, 1.0)


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    (file := tmp_path / "a.pt2").write_text("mine")
    policy = torque(lambda seen: seen[:, :1])
    branching = torque(lambda seen: seen[:, :1] if seen.sum() > 0 else -seen[:, :1])
    with pytest.raises(FileExistsError, match="overwrite"):
        export_policy(policy, file, pendulums())
    with pytest.raises(RuntimeError, match=r"torch\.export cannot take.*\n.*no branch"):
        export_policy(branching, file, pendulums(), overwrite=True)
    assert file.read_text() == "mine"
    export_policy(policy, file, pendulums(), overwrite=True)
    assert torch.export.load(file).module()(observation=torch.ones(1, 3))["action"].item() == 1
    assert list(tmp_path.iterdir()) == [file]


def test_a_file_that_acts_differently_is_not_kept(tmp_path):
    calls = iter(range(1000))
    with pytest.raises(RuntimeError, match=r"'action' differs.*nothing was written"):
        export_policy(
            torque(lambda seen: seen[:, :1] + next(calls)), tmp_path / "a.pt2", pendulums()
        )
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_explained(tmp_path):
    env, actor = pendulums(), torque(nn.Linear(3, 1))
    through_numpy = torque(lambda seen: torch.from_numpy(np.tanh(seen.numpy()[:, :1])))
    (tmp_path / "folder.pt2").mkdir()
    for arguments, error, message in [
        ((actor, tmp_path / "a.pt", env), ValueError, r"use \.pt2 or \.onnx"),
        ((actor, tmp_path / "folder.pt2", env), IsADirectoryError, "is a folder"),
        ((actor, tmp_path / "a.pt2"), TypeError, "env="),
        ((actor, tmp_path / "a.pt2", gymnasium.make("Pendulum-v1")), TypeError, "GymEnv"),
        ((nn.Linear(3, 1), tmp_path / "a.pt2", env), TypeError, "Wrap this network"),
        ((through_numpy, tmp_path / "a.pt2", env), RuntimeError, "no NumPy"),
        ((actor, tmp_path / "a.pt2", sensors()), KeyError, "observation"),
    ]:
        with pytest.raises(error, match=message):
            export_policy(*arguments)


def test_the_command_exports_the_policy_of_a_run(tmp_path, capsys):
    flags = "--frames 128 --num-envs 2 --steps 64 --epochs 1 --eval-episodes 1 --no-compile"
    flags += " --normalize-observations --backend gymnasium"
    run = tmp_path / "run"
    assert main(["train", "ppo", "CartPole-v1", *flags.split(), "--out", str(run)]) == 0
    assert main(["export", str(run)]) == 0
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "input  observation: float32[batch, 4]",
        "output action: int64[batch]",
        str(run / "policy.pt2"),
    ]
    policy, config = load_policy(run)
    data = play(config.make_env(8), policy).reshape(-1)
    module = torch.export.load(run / "policy.pt2").module()
    assert module(observation=data["observation"])["action"].equal(data["action"])
    for more, said in (([], "--overwrite"), (["--format", "onnx", "--out", "a.pt2"], "ends in")):
        assert main(["export", str(run), *more]) == 1
        assert said in capsys.readouterr().err
    assert main(["export", str(run), "--overwrite"]) == 0


DRAWS = 20_000


def opened(file, seed):
    """The file as a function of named tensors, seeded as the manual says."""
    if file.suffix == ".pt2":
        module = torch.export.load(file).module()
        torch.manual_seed(seed)
        return module
    import onnxruntime

    onnxruntime.set_seed(seed)
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_outputs()]

    def run(**given):
        results = session.run(None, {name: value.numpy() for name, value in given.items()})
        return dict(zip(names, map(torch.from_numpy, results), strict=True))

    return run


class Shop(gymnasium.Env):
    observation_space = spaces.Dict(
        price=spaces.Box(0, 9, (2,)),
        weather=spaces.Discrete(3, start=1),
        shelves=spaces.MultiDiscrete([2, 4]),
        action_mask=spaces.MultiBinary(3),
    )
    action_space = spaces.Discrete(3)
    row = {"price": [1.0, 2.0], "weather": 3, "shelves": [1, 3], "action_mask": [0, 1, 1]}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return self.row, {}

    def step(self, action):
        return self.row, 1.0, True, False, {}


@pytest.mark.parametrize("ending", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_file_gives_no_action_for_the_rows_that_predict_refuses(ending, tmp_path):
    if ending == "onnx":
        pytest.importorskip("onnxscript")
    few = {"frames": 8, "num_envs": 2, "steps": 4, "eval_episodes": 1, "compile": False}
    ppo.train(ppo.defaults(Shop, out=str(tmp_path / "run"), act_by="mode", progress=False, **few))
    policy, _ = load_policy(tmp_path / "run")
    faults = [
        {"weather": 0},
        {"weather": 4},
        {"shelves": [2, 3]},
        {"shelves": [0, -1]},
        {"price": [math.inf, 1]},
        {"price": [1, math.nan]},
        {"action_mask": [0, 0, 0]},
    ]
    rows = [Shop.row | fault for fault in ({}, *faults)]
    for row in rows[1:]:
        with pytest.raises(ValueError, match="predict"):
            policy.predict(row)
    file, given = tmp_path / f"a.{ending}", {}
    for port in export_policy(policy, file)["inputs"]:
        values = [row[port["name"]] for row in rows]
        given[port["name"]] = torch.tensor(values, dtype=getattr(torch, port["dtype"]))
    actions = opened(file, 0)(**given)["action"].tolist()
    assert actions == [policy.predict(Shop.row), *[-(2**63)] * len(faults)]


def exported(policy, env, file):
    if file.suffix == ".onnx":
        pytest.importorskip("onnxscript")
    description = export_policy(policy, file, env, deterministic=False)
    assert description["act_by"] == "sampling"
    return description


def many(row, count=DRAWS):
    return torch.as_tensor(row).expand(count, *torch.as_tensor(row).shape).clone()


def assert_frequencies(draws, chances):
    found = draws.bincount(minlength=len(chances)) / len(draws)
    assert ((found - chances).abs() <= 4.5 * (chances * (1 - chances) / len(draws)).sqrt()).all()


def assert_normal(draws, loc, scale):
    unit, error = (draws - loc) / scale, 4.5 / math.sqrt(len(draws))
    assert unit.mean(0).abs().max() < error
    assert (unit.std(0) - 1).abs().max() < error


@pytest.mark.parametrize("ending", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_only_legal_actions_are_drawn_and_by_their_chances(ending, tmp_path):
    _, env, actor, inputs = masked()
    description = exported(actor, env, file := tmp_path / f"a.{ending}")
    assert [port["name"] for port in description["inputs"]] == inputs
    legal, arm = torch.tensor([1, 0, 1, 1, 0]).bool(), torch.tensor([3.0, -2.0, 1.0])
    kind = getattr(torch, description["inputs"][-1]["dtype"])
    given = {"arm_angle": many(arm[:2]), "arm_speed": many(arm[2:]), "legal": many(legal).to(kind)}
    draws = opened(file, 0)(**given)["action"]
    assert_frequencies(draws + 2, actor.net(arm).masked_fill(~legal, -math.inf).softmax(-1))
    assert opened(file, 0)(**given)["action"].equal(draws)
    assert not opened(file, 1)(**given)["action"].equal(draws)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_the_parts_of_a_nested_action_are_independent_under_any_seed(ending, tmp_path):
    hand = spaces.Dict(grip=spaces.MultiBinary(1), push=spaces.Box(0, 3, (1,)))
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2), gear=spaces.MultiDiscrete([3]))
    env, net = GymEnv(Sensors(spaces.Dict({**space, "hand": hand}))), MLP(3, 10, [])
    for weight in net.parameters():
        nn.init.zeros_(weight)
    exported(
        StochasticActor(net, env.action_spec, in_keys=ARM), env, file := tmp_path / f"a.{ending}"
    )

    def draw(run, count):
        out = run(arm_angle=torch.zeros(count, 2), arm_speed=torch.zeros(count, 1))
        return {name.rpartition("_")[2]: value.flatten() for name, value in out.items()}

    for seed in range(5):
        found = draw(opened(file, seed), DRAWS)
        for name, count in ("a", 2), ("b", 2), ("grip", 2), ("gear", 3):
            assert_frequencies(found[name].long(), torch.full([count], 1 / count))
        assert_normal((found["push"].double() / 1.5 - 1).atanh(), 0, 1)
        correlations = torch.stack([value.float() for value in found.values()]).corrcoef()
        assert (correlations - torch.eye(5)).abs().max() < 4.5 / math.sqrt(DRAWS)
    if ending == "onnx":  # Its generators start near 0 under a small seed.
        assert 4 < sum(draw(opened(file, seed), 1)["a"] for seed in range(24)) < 20


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_each_step_draws_anew_from_what_the_memory_says(ending, tmp_path):
    env, head = pendulums(), MLP(8, 2, [])
    actor = StochasticActor(head, env.action_spec, in_keys=["features"])
    memory, file = GRUModule(3, 8), tmp_path / f"a.{ending}"
    exported(TensorDictSequential(memory, actor), env, file)
    run, state, noises = opened(file, 3), torch.zeros(DRAWS, 1, 8), []
    td = TensorDict(batch_size=[1])
    for step, seen in enumerate(3 * torch.randn(3, 3)):
        td.update({"observation": seen[None], "is_init": torch.tensor([[step == 0]])})
        loc, log_scale = head(memory(td)["features"])[0].detach()
        out = run(observation=many(seen), is_init=many([step == 0]), recurrent_state=state)
        state, td["recurrent_state"] = out["next_recurrent_state"], td["next", "recurrent_state"]
        noises.append((out["action"][:, 0].double() / 2).atanh())
        assert_normal(noises[-1], loc, log_scale.exp())
    assert (torch.stack(noises).corrcoef() - torch.eye(3)).abs().max() < 4.5 / math.sqrt(DRAWS)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_each_agent_draws_for_itself(ending, tmp_path):
    _, env, policy, _ = agents()
    ports = exported(policy, env, file := tmp_path / f"a.{ending}")["inputs"]
    given = {
        p["name"]: torch.zeros(DRAWS, *p["shape"], dtype=getattr(torch, p["dtype"])) for p in ports
    }
    draws = opened(file, 2)(**given)["agents_action"].flatten(1)
    assert (draws.T.corrcoef() - torch.eye(draws.shape[1])).abs().max() < 4.5 / math.sqrt(DRAWS)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_a_beta_policy_draws_from_its_distribution(ending, tmp_path):
    env, net, seen = pendulums(), MLP(3, 2, []), torch.ones(3)
    exported(StochasticActor(net, env.action_spec, Beta), env, file := tmp_path / f"a.{ending}")
    draws = (opened(file, 0)(observation=many(seen))["action"] + 2) / 4
    expected = torch.distributions.Beta(*(1 + net(seen).detach().exp()))
    assert_normal(draws, expected.mean, expected.stddev)


@pytest.mark.parametrize("shape", [0.2, 1.0, 3.0, 500.0])
def test_gamma_samples_from_plain_noise_follow_the_distribution_function(shape):
    torch.manual_seed(0)
    gamma = torch.distributions.Gamma(torch.tensor(shape), 2.0)
    with PlainGamma():
        draws = gamma.sample([DRAWS])
    torch.manual_seed(0)
    assert not draws.equal(gamma.sample([DRAWS]))
    distance = (gamma.cdf(draws.sort().values) - torch.linspace(0, 1, DRAWS)).abs().max()
    assert distance < 1.95 / math.sqrt(DRAWS)  # Kolmogorov's bound at 0.1%.


@pytest.mark.slow
def test_a_file_that_draws_from_another_distribution_is_not_kept(tmp_path, monkeypatch):
    def widen(graph):
        (node,) = (each for each in graph.node if each.op_type == "RandomNormalLike")
        next(each for each in node.attribute if each.name == "scale").f = 2

    monkeypatch.setattr(formats, "_mend_draws", widen)
    policy = torque(lambda seen: torch.randn(seen[:, :1].shape))
    with pytest.raises(RuntimeError, match="'action' has another distribution"):
        exported(policy, pendulums(), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_follows_the_run_unless_it_is_told_otherwise(tiny, tmp_path, capsys):
    run = ppo.train(tiny(act_by="sampling", frames=16))["out"]
    for flags, act_by, count in ([], "sampling", 2), (["--act-by", "mode"], "mode", 1):
        file = tmp_path / f"{act_by}.pt2"
        assert main(["export", run, "--out", str(file), *flags]) == 0
        assert act_by in capsys.readouterr().out
        extra = {"rlkit.json": ""}
        module = torch.export.load(file, extra_files=extra).module()
        assert json.loads(extra["rlkit.json"])["act_by"] == act_by
        assert len(module(observation=torch.zeros(100, 4))["action"].unique()) == count
