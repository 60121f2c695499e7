"""Which cases are compared with which, and the ratio that each aims at."""

from typing import NamedTuple


class Peer(NamedTuple):
    name: str
    case: str
    aim: float = 0.0


class Comparison(NamedTuple):
    title: str
    case: str
    peers: list[Peer]
    per: int = 1
    """The steps in one timed call."""

    @property
    def cases(self):
        return [self.case, *(peer.case for peer in self.peers)]


def beside_torchrl(title, case, aim, *others, per=1):
    """A case whose name holds the library's."""
    peer = Peer("TorchRL", case.format("torchrl"), aim)
    return Comparison(title, case.format("rlkit"), [peer, *others], per)


def update(name, size=64, mode="compiled", library="rlkit"):
    return f"test_losses.py::test_loss[{name}-{size}-update-{mode}-{library}]"


def eager_torchrl(name, aim, size=64):
    return Peer("TorchRL, eager", update(name, size, "eager", "torchrl"), aim)


def products(name):
    return Peer("Its matrix products", f"test_losses.py::test_matmuls[64-{name}]")


def collecting(title, case, theirs, mode, aim, per):
    """Where rlkit compiles the step, TorchRL is timed with and without a compiled policy."""
    peers = [Peer("TorchRL", theirs.format("eager"), aim)]
    if mode == "compiled":
        peers.append(Peer("TorchRL, compiled", theirs.format(mode), aim))
    return Comparison(title, case, peers, per)


def returns(name, shape, aim):
    case = f"test_returns.py::test_returns[{name}-{shape}-scalar-{{}}]"
    kinds = ("loop", "vectorised")
    peers = [Peer(f"TorchRL, {kind}", case.format(f"torchrl-{kind}"), aim) for kind in kinds]
    return Comparison(f"Returns: `{name}`, {shape.replace('x', '×')}", case.format("rlkit"), peers)


def sample(title, shape, storage, sampler, aim):
    floor = Peer("NumPy's `take`", f"test_buffers.py::test_bare_take[{shape}]")
    case = f"test_buffers.py::test_sample[{shape}-{storage}-{sampler}-{{}}]"
    bare = (storage, sampler) == ("tensor", "random")
    return beside_torchrl(f"Buffer: {title}", case, aim, *[floor] * bare)


NAMES = {"sb3": "Stable-Baselines3", "script": "Hand-written", "rejax": "Rejax", "sbx": "SBX"}


def training(title, case, per=1, **aims):
    case = f"test_training.py::{case}"
    peers = [Peer(NAMES[library], case.format(library), aim) for library, aim in aims.items()]
    return Comparison(title, case.format("rlkit"), peers, per)


def ppo(title, env, backend, per=1, **aims):
    return training(f"Training: PPO, {title}", f"test_ppo[{env}-{backend}-{{}}]", per, **aims)


def sac(width, **aims):
    title = f"Training: SAC, a step of Pendulum, 2×{width}"
    return training(title, f"test_sac[{width}-{{}}]", per=1000, script=1, **aims)


TRAINING = [
    ppo("100k frames of Gymnasium's CartPole", "CartPole-v1", "gymnasium", sb3=7),
    ppo("the same on the native CartPole", "CartPole-v1", "native", rejax=1.3),
    ppo("the same on EnvPool's", "CartPole-v1", "envpool", sb3=6, script=2),
    ppo("a frame of HalfCheetah", "HalfCheetah-v5", "envpool", 20_480, sb3=4.5, script=1),
    sac(256, sb3=2, sbx=1.3),
    sac(64, sb3=6, sbx=2.5),
    beside_torchrl("Training: MAPPO on VMAS's navigation", "test_batched.py::test_mappo[{}]", 1.5),
    Comparison(
        "Two ranks: PPO on HalfCheetah, a core each",
        "test_distributed.py::test_two_processes[ranks]",
        [Peer("Two independent runs", "test_distributed.py::test_two_processes[independent]", 0.8)],
    ),
    training("Process: PPO on Gymnasium's CartPole, cold", "test_process[gymnasium-{}]", sb3=2.5),
    training("Process: PPO on the native CartPole, cold", "test_process[native-{}]", rejax=1.3),
    Comparison(
        "Process: `import rlkit.envs, rlkit.objectives`",
        "test_training.py::test_import[rlkit.envs,rlkit.objectives]",
        [Peer("torch and tensordict", "test_training.py::test_import[torch,tensordict]")],
    ),
]

GROUPED = "TorchRL, a worker for each core"
ENVS = [
    beside_torchrl(
        "Env step: `GymEnv`, CartPole",
        "test_envs.py::test_gym_env[{}]",
        8,
        Peer("The simulator", "test_envs.py::test_bare_simulator"),
        per=500,
    ),
    beside_torchrl(
        "Env step: the same with `StepCounter`, `RewardSum` and `VecNorm`",
        "test_envs.py::test_transformed_env[{}]",
        10,
        per=500,
    ),
    Comparison(
        "Env step: the same three transforms, in a compiled collector",
        "test_envs.py::test_transformed_env_in_a_compiled_collector",
        [Peer("TorchRL", "test_envs.py::test_transformed_env[torchrl]", 10)],
        per=500,
    ),
    beside_torchrl(
        "Env step: `SerialEnv`, 8 CartPoles",
        "test_envs.py::test_serial_env[{}]",
        12,
        Peer("`SyncVectorEnv`", "test_envs.py::test_sync_vector_env"),
        per=500,
    ),
    beside_torchrl(
        "Env step: `ParallelEnv`, 8 Pendulums",
        "test_parallel_env.py::TestPendulums::test_{}",
        15,
        Peer(GROUPED, "test_parallel_env.py::TestPendulums::test_grouped"),
        Peer("`AsyncVectorEnv`", "test_parallel_env.py::TestPendulums::test_async_vector_env", 4),
        per=400,
    ),
    beside_torchrl(
        "Env start: the same",
        "test_parallel_env.py::test_start[{}]",
        4,
        Peer(GROUPED, "test_parallel_env.py::test_start[grouped]"),
    ),
    Comparison(
        "Env step: `ParallelEnv`, 2 workers, steps of 1 ms",
        "test_parallel_env.py::TestSlowSteps::test_rlkit",
        [
            Peer(
                "Two independent processes",
                "test_parallel_env.py::TestSlowSteps::test_independent_processes",
                0.85,
            )
        ],
        per=500,
    ),
    Comparison(
        "Env step: `EnvPoolEnv`, 16 HalfCheetahs",
        "test_envs.py::test_envpool_env",
        [Peer("Raw EnvPool", "test_envs.py::test_raw_envpool", 0.9)],
        per=500,
    ),
    *(
        Comparison(
            f"Env step: `{side}`, 1,024 worlds of VMAS's {scenario}",
            f"test_batched.py::test_steps[{scenario}-{side}]",
            [Peer("Bare VMAS", f"test_batched.py::test_steps[{scenario}-bare]", 0.9)],
            per=25,
        )
        for scenario in ("navigation", "transport")
        for side in ("VmasEnv", "TensorVectorEnv")
    ),
    beside_torchrl("`step_mdp`, flat keys", "test_envs.py::test_step_mdp[{}-flat-default]", 1.5),
    beside_torchrl(
        "`step_mdp`, nested keys", "test_envs.py::test_step_mdp[{}-nested-default]", 1.5
    ),
]

COLLECTORS = [
    collecting(
        "Collector step: compiled, 8 serial Pendulums",
        "test_collectors.py::test_rlkit[compiled]",
        "test_collectors.py::test_torchrl[{}]",
        "compiled",
        10,
        per=128,
    ),
    Comparison(
        "Collector frame: compiled, 1,024 native CartPoles",
        "test_collectors.py::test_cartpole[native-1024]",
        [Peer("The same on 16 of EnvPool's", "test_collectors.py::test_cartpole[envpool-16]", 20)],
        per=32_768,
    ),
    *(
        collecting(
            f"Collector frame: {task}, {mode}, {kind}",
            f"test_multi_collectors.py::test_rlkit[{task}-{mode}-{kind}]",
            f"test_multi_collectors.py::test_torchrl[{task}-{{}}-{kind}]",
            mode,
            aim,
            per=frames,
        )
        for task, mode, aim, frames in (
            ("HalfCheetah", "compiled", 3, 4096),
            ("Pong", "eager", 1, 1024),
        )
        for kind in ("single", "sync", "async")
    ),
]

BUFFERS = [
    sample("sample images", "images", "tensor", "random", 5),
    sample("sample images from a memmap", "images", "memmap", "random", 5),
    sample("sample images from a list", "images", "list", "random", 2),
    sample("sample from 1M transitions", "transitions", "tensor", "random", 3),
    sample("8 slices from 1M transitions", "transitions", "tensor", "slices", 25),
    beside_torchrl("Buffer: extend by one step", "test_buffers.py::test_extend_by_one_step[{}]", 8),
    Comparison(
        "Buffer: prioritized sample and update, 1M",
        "test_buffers.py::test_prioritized_sample_and_update[rlkit]",
        [Peer("cpprb", "test_buffers.py::test_prioritized_sample_and_update[cpprb]", 2)],
    ),
    *(
        Comparison(
            f"Buffer: relabel by hindsight, {title}",
            f"test_goals_and_memory.py::test_relabel[{rows}-50-hindsight]",
            [
                Peer(
                    "A plain sample",
                    f"test_goals_and_memory.py::test_relabel[{rows}-50-plain]",
                    0.33,
                )
            ],
        )
        for title, rows in (("100k", 100_000), ("1M", 1_000_000))
    ),
    Comparison(
        "Buffer: save 1M transitions",
        "test_buffers.py::test_save[tensor]",
        [
            Peer("Write and `fsync` the bytes", "test_buffers.py::test_save[write and fsync]", 0.5),
            Peer("Write them to the page cache", "test_buffers.py::test_save[write]"),
        ],
    ),
]

RETURNS = [
    returns(name, shape, aim)
    for name in ("gae", "td1_return", "td_lambda_return")
    for shape, aim in (("300x500", 10), ("32x512", 40))
]

UPDATES = [
    Comparison("Update: SAC, eager", update("SAC", mode="eager"), [eager_torchrl("SAC", 2.5)]),
    Comparison(
        "Update: SAC",
        update("SAC"),
        [
            eager_torchrl("SAC", 30),
            Peer("TorchRL, compiled", update("SAC", library="torchrl"), 3.5),
        ],
    ),
    Comparison(
        "Update: SAC, 2×256, batch 256", update("SAC", 256), [eager_torchrl("SAC", 2, size=256)]
    ),
    *(
        Comparison(f"Update: {name}", update(name), [eager_torchrl(name, 5)])
        for name in (
            *("A2C", "Reinforce", "ClipPPO", "KLPENPPO", "DQN", "DistributionalDQN"),
            *("DiscreteSAC", "DDPG", "TD3", "REDQ", "BC", "TD3BC", "DiscreteCQL"),
            *("TQC", "CrossQ", "DroQ", "SimBa", "RLPD"),
        )
    ),
    *(
        beside_torchrl(f"Update: {name}", f"test_q_learning.py::test_update[{name}-{{}}]", 5)
        for name in ("NoisyDQN", "PQN", "VDN", "QMIX")
    ),
    *(
        beside_torchrl(f"Update: {title}", f"test_goals_and_memory.py::test_update[{name}-{{}}]", 5)
        for title, name in (("RND", "RND"), ("recurrent DQN", "DQN"), ("recurrent SAC", "SAC"))
    ),
    *(
        Comparison(f"Update: {name}", update(name), [eager_torchrl(name, 5), products(name)])
        for name in ("CQL", "IQL")
    ),
    *(
        Comparison(
            f"Update: {name}",
            update(name),
            [Peer("d3rlpy", f"test_losses.py::test_d3rlpy[64-{name}]", 3), products(name)],
        )
        for name in ("BEAR", "PLAS")
    ),
]

PLANNING = Comparison(
    "Planning: an action of the Decision Diffuser, in 6 steps",
    "test_diffuser.py::test_acting[1-few-steps]",
    [Peer("The full chain", "test_diffuser.py::test_acting[1-full-chain]", 10)],
)

COMPARISONS = [*TRAINING, *ENVS, *COLLECTORS, *BUFFERS, *RETURNS, *UPDATES, PLANNING]
