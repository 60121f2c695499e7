"""Every loss forward, forward and backward, and as a whole update, beside TorchRL.

Both libraries get the same networks, squared errors and fused Adam. Delayed actors are updated on
every step, since TorchRL's losses always compute that term. TorchRL has no QR-DQN, and its
CQL adds a term that rlkit lacks, "loss_actor_bc", which is left out of the backward pass. BEAR and
PLAS, which TorchRL lacks too, are timed after their warm-ups beside d3rlpy, if that is installed.
TQC and CrossQ are timed beside sb3-contrib too. DroQ, SimBa and RLPD are networks for SAC and REDQ.
TorchRL's "compiled" is its loss and the backward pass: fused Adam and the targets stay eager.
On a GPU, "captured" is a compiled update inside a CUDA graph: for TorchRL, by `CudaGraphModule`.
"""

import math
from functools import partial
from itertools import pairwise

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CudaGraphModule,
    NormalParamExtractor,
    TensorDictModule,
    set_interaction_type,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.conditions import sized
from rlkit import objectives
from rlkit.modules import (
    MLP,
    Actor,
    ConditionalVAE,
    DecisionDiffuser,
    EnsembleMLP,
    InverseDynamics,
    QValueActor,
    ResidualMLP,
    StochasticActor,
    TemporalUNet,
    ValueOperator,
)
from rlkit.specs import Bounded, Categorical
from rlkit.training import Learner

OBSERVATIONS, ACTIONS, ATOMS, QUANTILES, DROPOUT = 17, 6, 51, 25, 0.01
BOX, CHOICE = Bounded(-1.0, 1.0, (ACTIONS,)), Categorical(ACTIONS)
SUPPORT, BOTH = torch.linspace(-10, 10, ATOMS), ["observation", "action"]
ON_POLICY = ["A2C", "Reinforce", "ClipPPO", "KLPENPPO", "PPOLagrangian"]
DISCRETE = ["DQN", "DistributionalDQN", "QRDQN", "DiscreteSAC", "DiscreteCQL"]
OFFLINE = ["BC", "TD3BC", "CQL", "IQL", "BEAR", "PLAS", "DecisionDiffuser"]
HORIZON = 8
RATE = 1e-8  # At a usual learning rate, thousands of updates on one batch diverge.
CASES = [(name, 64) for name in (*ON_POLICY, *DISCRETE, "DDPG", "TD3", "REDQ", "SAC", *OFFLINE)]
# Networks that an existing loss takes, and that loss.
VARIANTS = {"DroQ": "SAC", "SimBa": "SAC", "RLPD": "REDQ"}
CASES += [(name, 64) for name in ("TQC", "CrossQ", *VARIANTS)]
CASES.append(("SAC", 256))  # The number is both the width of the two layers and the batch size.


def our_loss(name, size):
    def net(outputs, inputs=OBSERVATIONS, **options):
        build = ResidualMLP if name == "SimBa" else MLP
        return build(inputs, outputs, [size, size], batch_renorm=name == "CrossQ", **options)

    kind = getattr(objectives, f"{VARIANTS.get(name, name)}Loss")
    shape = QUANTILES if name == "TQC" else 1, OBSERVATIONS + ACTIONS
    droq = {"layer_norm": True, "mc_dropout": DROPOUT} if name == "DroQ" else {}
    pair = [ValueOperator(net(*shape, **droq), BOTH) for _ in range(2)]
    if name in ON_POLICY:
        actor = StochasticActor(net(2 * ACTIONS), BOX, "normal", return_params=name == "KLPENPPO")
        if name == "PPOLagrangian":
            cost_critic = ValueOperator(net(1), out_keys=["cost_value"])
            return kind(actor, ValueOperator(net(1)), cost_critic, cost_limit=25.0)
        return kind(actor, ValueOperator(net(1)))
    match name:
        case "DQN" | "DiscreteCQL":
            return kind(QValueActor(net(ACTIONS), CHOICE), double_dqn=False)
        case "DistributionalDQN":  # TorchRL's is always double.
            return kind(QValueActor(net(ACTIONS * ATOMS), CHOICE, support=SUPPORT), double_dqn=True)
        case "QRDQN":
            return kind(QValueActor(net(ACTIONS * ATOMS), CHOICE, num_quantiles=ATOMS))
        case "DiscreteSAC":
            tables = [ValueOperator(net(ACTIONS)) for _ in range(2)]
            return kind(StochasticActor(net(ACTIONS), CHOICE), tables)
        case "DDPG":
            return kind(Actor(net(ACTIONS), BOX), pair[0])
        case "TD3" | "TD3BC":
            return kind(Actor(net(ACTIONS), BOX), pair, actor_delay=1)
        case "BC":
            return kind(Actor(net(ACTIONS), BOX))
        case "IQL":
            return kind(StochasticActor(net(2 * ACTIONS), BOX), pair, ValueOperator(net(1)))
        case "BEAR" | "PLAS":
            encoder = net(4 * ACTIONS, OBSERVATIONS + ACTIONS)
            vae = ConditionalVAE(encoder, net(ACTIONS, OBSERVATIONS + 2 * ACTIONS), BOX)
            actor = StochasticActor(net(2 * ACTIONS), BOX)
            if name == "PLAS":
                actor = Actor(net(2 * ACTIONS), vae.latent_spec())
            return kind(actor, pair, vae, warmup_updates=0)
        case "DecisionDiffuser":
            denoiser = TemporalUNet(OBSERVATIONS, widths=(size // 2, size))
            inverse = InverseDynamics(OBSERVATIONS, BOX, [size, size])
            model = DecisionDiffuser(denoiser, inverse, horizon=HORIZON, labels={"return_to_go": 1})
            return kind(model)
        case "CrossQ":
            return kind(StochasticActor(net(2 * ACTIONS), BOX), pair, actor_delay=1)
        case "REDQ" | "RLPD":
            options = {"num_members": 10, "layer_norm": name == "RLPD"}
            ten = EnsembleMLP(OBSERVATIONS + ACTIONS, 1, [size, size], **options)
            actor = StochasticActor(net(2 * ACTIONS), BOX)
            return kind(actor, ValueOperator(ten, BOTH), actor_delay=1)
    return kind(StochasticActor(net(2 * ACTIONS), BOX), pair)


class Plain(nn.Sequential):
    """Layers without `MLP`'s checks, so that the peer does not pay for them."""

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0])


def their_layers(name, inputs, size, outputs):
    from torchrl.modules import BatchRenorm1d

    if name == "SimBa":
        return [ResidualMLP(inputs, outputs, [size, size])]
    is_critic, layers = inputs > OBSERVATIONS, []
    for fan_in, fan_out in pairwise([inputs, size, size]):
        layers += [BatchRenorm1d(fan_in)] * (name == "CrossQ") + [nn.Linear(fan_in, fan_out)]
        layers += [nn.Dropout(DROPOUT)] * (is_critic and name == "DroQ")
        layers += [nn.LayerNorm(fan_out)] * (is_critic and name in ("DroQ", "RLPD")) + [nn.ReLU()]
    return layers + [BatchRenorm1d(size)] * (name == "CrossQ") + [nn.Linear(size, outputs)]


def their_loss(name, size):
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl import modules

    if name in ("QRDQN", "BEAR", "PLAS", "PPOLagrangian", "DecisionDiffuser"):
        pytest.skip(f"TorchRL has no {name}")

    def module(outputs, *out_keys, tail=(), in_keys=("observation",)):
        inputs = OBSERVATIONS + ACTIONS * ("action" in in_keys)
        net = Plain(*their_layers(name, inputs, size, outputs), *tail)
        return TensorDictModule(net, list(in_keys), list(out_keys))

    def stochastic(body, distribution):
        return modules.ProbabilisticActor(
            body, in_keys=body.out_keys, distribution_class=distribution, return_log_prob=True
        )

    kind, l2 = getattr(peer, f"{VARIANTS.get(name, name)}Loss"), {"loss_function": "l2"}
    gaussian = module(2 * ACTIONS, "loc", "scale", tail=[NormalParamExtractor()])
    critic = module(1, "state_action_value", in_keys=BOTH)
    actor = module(ACTIONS, "action", tail=[nn.Tanh()])
    discrete = {"action_space": "categorical"}
    if name in ON_POLICY:
        policy = stochastic(gaussian, modules.IndependentNormal)
        # Its penalty adapts on every call, and on one batch would double until it overflows.
        steady = {"increment": 1.0, "decrement": 1.0} if name == "KLPENPPO" else {}
        return kind(policy, module(1, "state_value"), loss_critic_type="l2", **steady)
    match name:
        case "DQN" | "DiscreteCQL":
            return kind(
                modules.QValueActor(module(ACTIONS, "action_value"), **discrete), **discrete
            )
        case "DistributionalDQN":
            body = module(
                ACTIONS * ATOMS, "action_value", tail=[nn.Unflatten(-1, (ATOMS, ACTIONS))]
            )
            return kind(
                modules.DistributionalQValueActor(body, support=SUPPORT, **discrete), gamma=0.99
            )
        case "DiscreteSAC":
            policy = stochastic(module(ACTIONS, "logits"), torch.distributions.Categorical)
            return kind(
                policy, module(ACTIONS, "action_value"), num_actions=ACTIONS, **discrete, **l2
            )
        case "DDPG":
            return kind(actor, critic, delay_actor=True)
        case "TD3" | "TD3BC":
            return kind(actor, critic, bounds=(-1, 1), **l2)
        case "BC":
            return kind(actor, **l2)
        case "TQC":
            policy = stochastic(gaussian, modules.TanhNormal)
            critic = module(QUANTILES, "state_action_value", in_keys=BOTH)
            return kind(policy, critic, num_qvalue_nets=2, target_entropy=-ACTIONS)
        case "IQL":
            policy = stochastic(gaussian, modules.TanhNormal)
            return kind(policy, critic, module(1, "state_value"), **l2)
    return kind(stochastic(gaussian, modules.TanhNormal), critic, target_entropy=-ACTIONS, **l2)


def transitions(name, size):
    done = torch.rand(size, 1) < 0.1
    after = {"reward": torch.randn(size, 1), "done": done, "terminated": done.clone()}
    batch = TensorDict(
        observation=torch.randn(size, OBSERVATIONS),
        action=(CHOICE if name in DISCRETE else BOX).rand(size),
        next={"observation": torch.randn(size, OBSERVATIONS), **after},
        batch_size=[size],
    )
    if name in ON_POLICY:
        with torch.no_grad(), set_interaction_type("random"):
            our_loss(name, size).actor(batch)
        batch["advantage"], batch["value_target"] = torch.randn(2, size, 1)
        if name == "PPOLagrangian":
            batch["cost_advantage"], batch["cost_value_target"] = torch.randn(2, size, 1)
        if name == "KLPENPPO":
            batch["loc"], batch["scale"] = batch["action_loc"], batch["action_scale"]
    if name == "DecisionDiffuser":
        steps = [transitions("BC", size) for _ in range(HORIZON - 1)]
        batch = torch.stack(steps, 1).set("return_to_go", torch.rand(size, HORIZON - 1, 1))
    return batch


def total(out):
    return sum(
        value for key, value in out.items() if key.startswith("loss") and key != "loss_actor_bc"
    )


def weights(loss):
    """How many numbers are trained, apart from temperatures."""
    return sum(each.numel() for each in loss.parameters() if each.requires_grad and each.ndim)


def make_step(name, size, work, library, mode, device="cpu"):
    """A function that does `work` once and returns the loss's outputs."""
    compiled, captured = mode != "eager", mode == "captured"
    batch = transitions(name, size).to(device)
    loss = (our_loss if library == "rlkit" else their_loss)(name, size).to(device)
    if library == "torchrl":
        assert weights(loss) == weights(our_loss(name, size))
    updaters = objectives if library == "rlkit" else pytest.importorskip("torchrl.objectives")
    if name == "DecisionDiffuser":
        updater = objectives.EMAUpdate(loss)
    else:
        has_targets = name not in (*ON_POLICY, "BC", "CrossQ")
        updater = updaters.SoftUpdate(loss, tau=0.005) if has_targets else None
    capturable = captured and library == "torchrl"
    optimizer = torch.optim.Adam(loss.parameters(), RATE, fused=True, capturable=capturable)
    if library == "rlkit" and work == "update":
        options = {"compile": compiled and "strict", "cudagraph": captured}
        learner = Learner(loss, optimizer, target_updater=updater, **options)
        return lambda: learner.step(batch)
    torch.compiler.reset()
    forward = torch.compile(loss) if compiled else loss

    def step(batch):
        # TorchRL's discrete CQL leaves entries in the batch that hold on to its last graph.
        out = forward(batch.copy() if name == "DiscreteCQL" else batch)
        if work != "forward":
            total(out).backward()
            if work == "update":
                optimizer.step()
                if updater is not None:
                    updater.step()
            optimizer.zero_grad()
        return out.detach() if captured else out

    return partial(CudaGraphModule(step, warmup=3) if captured else step, batch)


@pytest.mark.parametrize("library", ["rlkit", "torchrl"])
@pytest.mark.parametrize("mode", ["eager", "compiled", "captured"])
@pytest.mark.parametrize("work", ["forward", "backward", "update"])
@pytest.mark.parametrize(("name", "size"), CASES)
def test_loss(benchmark, name, size, work, mode, library, device):
    if mode == "captured" and (device.type, work) != ("cuda", "update"):
        pytest.skip("only whole updates are captured, on a GPU")
    if (mode, library) == ("captured", "torchrl") and name in ("KLPENPPO", "DistributionalDQN"):
        pytest.skip("it reads a tensor on the host, which a CUDA graph forbids")
    benchmark.group = f"{name} {work}, 2x{size}, batch {size}"
    step = make_step(name, size, work, library, mode, device)
    for _ in range(sized(5, 0)):  # Compilation is not timed.
        step()
    assert total(benchmark(step)).isfinite()


@pytest.mark.parametrize("name", ["BEAR", "PLAS"])
@pytest.mark.parametrize("size", [64])
def test_d3rlpy(benchmark, name, size):
    """Its update on ready tensors. It has no fused Adam, and compiles only on a GPU."""
    d3rlpy = pytest.importorskip("d3rlpy")
    benchmark.group = f"{name} update, 2x{size}, batch {size}"
    layers = d3rlpy.models.VectorEncoderFactory([size, size])
    options = {"warmup_steps": 0}
    for role in ("actor", "critic", "imitator"):
        options |= {f"{role}_encoder_factory": layers, f"{role}_learning_rate": RATE}
    if name == "BEAR":  # The paper has no temperature to learn.
        options |= {"temp_learning_rate": 0.0, "initial_temperature": 1e-20}
    algorithm = getattr(d3rlpy.algos, f"{name}Config")(**options).create("cpu:0")
    algorithm.create_impl((OBSERVATIONS,), ACTIONS)
    ours = transitions(name, size)
    batch = d3rlpy.torch_utility.TorchMiniBatch(
        observations=ours["observation"],
        actions=ours["action"],
        rewards=ours["next", "reward"],
        next_observations=ours["next", "observation"],
        next_actions=ours["action"],
        returns_to_go=ours["next", "reward"],
        terminals=ours["next", "terminated"].float(),
        intervals=torch.ones(size, 1),
        device="cpu:0",
    )
    assert math.isfinite(benchmark(algorithm.impl.update, batch, 1)["critic_loss"])


@pytest.mark.parametrize("name", ["TQC", "CrossQ"])
@pytest.mark.parametrize("size", [64])
def test_sb3_contrib(benchmark, name, size):
    """Its update on ready tensors, with fused Adam."""
    kind = getattr(pytest.importorskip("sb3_contrib"), name)
    from stable_baselines3.common.logger import Logger

    benchmark.group = f"{name} update, 2x{size}, batch {size}"
    env = gymnasium.Env()
    env.observation_space, env.action_space = (
        gymnasium.spaces.Box(-1, 1, (n,)) for n in (OBSERVATIONS, ACTIONS)
    )
    networks = {"net_arch": [size, size], "optimizer_kwargs": {"fused": True}}
    options = {"policy_kwargs": networks} | ({"policy_delay": 1} if name == "CrossQ" else {})
    peer = kind("MlpPolicy", env, RATE, buffer_size=size, device="cpu", **options)
    peer.set_logger(Logger(None, []))
    rows = peer.replay_buffer
    for _ in range(size):
        now, after = torch.randn(2, OBSERVATIONS).numpy()
        rows.add(now, after, BOX.rand().numpy(), 1.0, False, [{}])
    batch = rows.sample(size)
    rows.sample = lambda *arguments, **keywords: batch
    benchmark(peer.train, 1, size)
    assert math.isfinite(peer.logger.name_to_value["train/critic_loss"])


class Products(TorchDispatchMode):
    """Notes the matrix products that run under it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.calls.append((getattr(torch, name), [tensor.detach() for tensor in args]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["CQL", "IQL", "BEAR", "PLAS"])
@pytest.mark.parametrize("size", [64])
def test_matmuls(benchmark, name, size):
    """The matrix products of one update alone, by torch's BLAS: a floor under eager code."""
    benchmark.group = f"{name} update, 2x{size}, batch {size}"
    step = make_step(name, size, "backward", "rlkit", "eager")
    with Products() as products:
        step()
    assert benchmark(lambda: sum(len(product(*args)) for product, args in products.calls))
