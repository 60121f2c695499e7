import math
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torch import nn

from rlkit.collectors import Collector
from rlkit.envs import (
    ClipAction,
    GymEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    make_env,
)
from rlkit.modules import MLP, GRUModule, StochasticActor
from rlkit.objectives import GAE
from rlkit.specs import Bounded
from rlkit.testing import CountingEnv, CountingGymEnv, assert_same
from rlkit.training import load, save

MODES = [False, "strict"]


def counting(native, length=3):
    if native:
        return CountingEnv(length, start=7, batch_size=(2,))
    return SerialEnv(2, lambda: GymEnv(CountingGymEnv(length, start=7)))


def pendulum(backend, num_envs=3, **options):
    torch.manual_seed(0)
    transforms = StepCounter(7), RewardSum(), ClipAction(), VecNorm(["observation", "reward"])
    env = TransformedEnv(make_env("Pendulum-v1", num_envs, backend), *transforms)
    env.set_seed(0)
    actor = StochasticActor(MLP(3, 1, [8]), env.action_spec, "normal", log_std_init=1.0)
    return Collector(env, actor, frames_per_batch=5 * num_envs, **options)


def take(collector, batches):
    return torch.cat([batch for _, batch in zip(range(batches), collector, strict=False)], -1)


def test_batches_continue_each_other_and_round_up():
    env = counting(False, (2, 5))
    env.set_seed(0)
    zero = lambda td: td.set("action", torch.zeros(2, dtype=torch.int64))  # noqa: E731
    collector = Collector(env, zero, frames_per_batch=8, total_frames=20)
    batches = list(collector)
    assert (len(batches), len(collector), collector.frames) == (3, 3, 24)
    assert batches[0].names == [None, "time"]
    env.set_seed(0)
    assert_same(torch.cat(batches, 1).exclude("collector"), env.rollout(12, zero, False))


def test_every_episode_has_an_id_of_its_own():
    env = SerialEnv(2, [lambda: CountingEnv(2), lambda: CountingEnv(5)])
    ids = take(Collector(env, frames_per_batch=6), 3)["collector", "traj_ids"]
    assert ids.tolist() == [[0, 0, 2, 2, 3, 3, 5, 5, 6], [1] * 5 + [4] * 4]


@pytest.mark.parametrize("compile", MODES)
@pytest.mark.parametrize("native", [False, True])
def test_recurrent_state_is_carried_across_batches_and_zeroed(native, compile):
    def policy(td):
        total = td.get("total", torch.zeros(2, 1)) + td["observation"]
        return td.update({"action": torch.zeros(2, dtype=torch.int64), ("next", "total"): total})

    collector = Collector(counting(native), policy, frames_per_batch=4, compile=compile)
    data = take(collector, 3)[1]
    assert data["total"].flatten().tolist() == [0, 7, 15] * 2
    assert data["next", "total"].flatten().tolist() == [7, 15, 24] * 2
    assert collector.compiled == bool(compile)


@pytest.mark.parametrize("compile", MODES)
def test_warm_up_batches_have_the_policys_keys_and_honest_log_probabilities(compile):
    def policy(td):
        td["extra", "x"], td["action_log_prob"] = torch.full((2,), 7), torch.zeros(2)
        return td.set("action", torch.ones(2, dtype=torch.int64))

    env = counting(False)
    env.set_seed(0)
    collector = Collector(env, policy, frames_per_batch=8, init_random_frames=20, compile=compile)
    data = take(collector, 4)
    assert (data["extra", "x"] == 7).all()
    assert data["action"][:, 10:].all()
    assert not data["action"][:, :10].all()
    assert data["action_log_prob"][0].tolist() == pytest.approx([math.log(0.5)] * 10 + [0] * 6)


@pytest.mark.parametrize("compile", MODES)
def test_each_batch_uses_the_latest_weights_from_its_first_step(compile):
    net = nn.Linear(1, 1).requires_grad_(False)
    net.weight.zero_()
    env = CountingEnv(action_spec=Bounded(0.0, 1.0, 1))
    policy = TensorDictModule(net, ["observation"], ["action"])
    batches = iter(Collector(env, policy, frames_per_batch=4, compile=compile))
    for value in (1, 0, 1):
        net.bias.fill_(value)
        assert next(batches)["action"].flatten().tolist() == [value] * 4


@pytest.mark.parametrize("compile", MODES)
def test_it_samples_unless_told_otherwise_and_eval_freezes_the_statistics(compile):
    collector = pendulum("gymnasium", compile=compile)
    batch = take(collector, 1)
    assert not batch["action"].allclose(collector.policy(batch.clone())["action"], atol=0.1)
    collector.env.eval()
    count = collector.env.transform[-1].statistics().count.item()
    with set_interaction_type(InteractionType.DETERMINISTIC):
        batch = take(collector, 1)
    torch.testing.assert_close(batch["action"], collector.policy(batch.clone())["action"])
    assert collector.env.transform[-1].statistics().count == count


@pytest.mark.parametrize("backend", ["gymnasium", "envpool", "native"])
def test_compiled_equals_eager_from_the_first_step(backend):
    eager = take(pendulum(backend), 4)
    collector = pendulum(backend, compile="strict")
    assert_same(take(collector, 4), eager, tolerance=2e-4)
    compilations = sum(graph.compilations for graph in collector._graphs.values())
    assert (collector.compiled, compilations) == (True, 1 if backend == "native" else 2)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["gymnasium", "native"])
def test_captured_equals_eager(backend):
    def collect(**options):
        collector = pendulum(backend, **options)
        collector.env.to("cuda").set_seed(0)
        collector.policy.to("cuda")
        batches = take(collector, 4)
        assert collector.captured == options.get("cudagraph", False)
        return batches

    eager = collect()
    for cudagraph in (False, True):
        assert_same(collect(compile="strict", cudagraph=cudagraph), eager, tolerance=1e-3)


def test_an_untraceable_policy_warns_once_and_runs_eagerly():
    def policy(td):
        return td.set("action", torch.tensor(int(td["observation"].item() > 0)))

    collector = Collector(CountingEnv(), policy, frames_per_batch=3, compile=True)
    with pytest.warns(RuntimeWarning, match="reads the value") as caught:
        assert take(collector, 2)["action"].tolist() == [0, 1, 1] * 2
    assert (len(caught), collector.compiled) == (1, False)


@pytest.mark.parametrize("compile", MODES)
def test_a_non_finite_observation_is_reported_and_poisons_nothing(compile):
    class Diverging(CountingEnv):
        native = True

        def _step(self, td):
            outcome = super()._step(td)
            return outcome | {("observation",): outcome["observation",] / (self.count != 6)}

    norm = VecNorm()
    zero = lambda td: td.set("action", torch.tensor(0))  # noqa: E731
    collector = Collector(
        TransformedEnv(Diverging(9), norm), zero, frames_per_batch=8, compile=compile
    )
    with pytest.raises(ValueError, match='"observation" from Diverging is not finite'):
        take(collector, 1)
    assert norm.statistics().var.isfinite().all()


@pytest.mark.parametrize("compile", MODES)
def test_an_action_out_of_range_is_reported_inside_a_graph_too(compile):
    policy = lambda td: td.set("action", td["observation"][0].long() // 3)  # noqa: E731
    with pytest.raises(ValueError, match='The action "action" is outside Categorical'):
        take(Collector(CountingEnv(9), policy, frames_per_batch=8, compile=compile), 1)


@pytest.mark.parametrize("compile", MODES)
def test_a_native_collector_resumes_in_mid_episode(compile, tmp_path):
    collector = pendulum("native", compile=compile)
    take(collector, 2)
    save(tmp_path / "saved", collector=collector)
    expected = take(collector, 2)
    other = pendulum("native", compile=compile)
    load(tmp_path / "saved", collector=other)
    with warnings.catch_warnings(action="error"):
        assert_same(take(other, 2), expected)
    assert other.frames == 60


def test_statistics_are_saved_with_the_collector_and_episodes_restart_if_they_must(tmp_path):
    collector, other = pendulum("envpool"), pendulum("envpool")
    take(collector, 2)
    save(tmp_path / "saved", collector=collector)
    load(tmp_path / "saved", collector=other)
    raw = TensorDict(observation=torch.randn(4, 3), batch_size=[4])
    assert_same(other.inference_policy()(raw.clone()), collector.inference_policy()(raw.clone()))
    with pytest.warns(UserWarning, match="new episodes start"):
        assert take(other, 1)["is_init"][:, 0].all()


def test_using_the_env_in_between_is_noticed():
    collector = Collector(TransformedEnv(CountingEnv(9), StepCounter()), frames_per_batch=2)
    take(collector, 1)
    collector.env.base_env.rollout(3)
    with pytest.warns(UserWarning, match="not where the collector left it"):
        batch = take(collector, 1)
    assert (batch["observation"][0], batch["collector", "traj_ids"][0]) == (0, 1)


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="multiple of the number of envs, 2"):
        Collector(counting(True), frames_per_batch=5)
    elsewhere = TensorDictModule(nn.Linear(1, 1, device="meta"), ["observation"], ["action"])
    with pytest.raises(ValueError, match=r'env.to\("meta"\)'):
        take(Collector(counting(True), elsewhere, frames_per_batch=2), 1)

    def moody(td):
        return td.update(
            {"action": torch.tensor(0), **({"x": td["is_init"]} if td["is_init"] else {})}
        )

    with pytest.raises(KeyError, match='"x" on some steps only'):
        take(Collector(CountingEnv(), moody, frames_per_batch=3), 1)


def constant(td):
    return td.set("action", torch.zeros(1))


def test_a_value_that_a_reset_changes_is_seen_within_the_batch():
    class Curriculum(Transform):
        level = 0.0

        def on_reset(self, td, mask):
            self.level += 100
            return td

        def on_step(self, td):
            return td.set("reward", td["reward"] * 0 + self.level)

    env = TransformedEnv(GymEnv("Pendulum-v1", max_episode_steps=2), Curriculum())
    batch = take(Collector(env, constant, frames_per_batch=6, compile="strict"), 1)
    assert batch["next", "reward"].flatten().tolist() == [100, 100, 200, 200, 300, 300]


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_policy_that_reads_the_simulator_never_acts_on_a_stale_value(held):
    env = GymEnv("Pendulum-v1")
    simulator = env.gym_env.unwrapped
    speed = (lambda: simulator.state[1]) if held else lambda: env.gym_env.unwrapped.state[1]
    policy = lambda td: td.set("action", torch.tensor([float(speed()) / 8]))  # noqa: E731
    batch = take(Collector(env, policy, frames_per_batch=6, compile=True), 2)
    torch.testing.assert_close(batch["action"], batch["observation"][:, 2:] / 8)


def test_an_envs_plain_state_does_not_stop_the_policy_from_compiling():
    class Plain(CountingEnv):
        native, steps = False, 0

        def _step(self, td):
            self.steps += 1
            return super()._step(td)

    env = TransformedEnv(Plain(action_spec=Bounded(-1.0, 1.0, 1)), StepCounter())
    collector = Collector(env, constant, frames_per_batch=3, compile="strict")
    assert take(collector, 15)["observation"].flatten().tolist() == [0, 1, 2] * 15
    assert sum(graph.compilations for graph in collector._graphs.values()) == 2


def test_weights_that_a_plain_function_hides_are_neither_frozen_nor_saved():
    net = nn.Linear(1, 1)
    collector = Collector(CountingEnv(), lambda td: net(td), frames_per_batch=1)
    with pytest.raises(TypeError, match="plain function"):
        collector.inference_policy()
    with pytest.warns(UserWarning, match="plain function"):
        collector.state_dict()


def test_advantages_of_a_flattened_batch_stay_within_each_env():
    collector = Collector(counting(True, 99), frames_per_batch=8)
    take(collector, 1)
    batch, gae = take(collector, 1), GAE(gamma=0.5, lmbda=1.0, value_network=None)
    assert gae(batch.reshape(-1))["advantage"].flatten().tolist() == [1.875, 1.75, 1.5, 1] * 2


def test_counts_may_be_numpy_integers_or_round_floats():
    env = make_env("CartPole-v1", np.int64(2), "gymnasium")
    assert take(Collector(env, frames_per_batch=1e1, total_frames=2e1), 9).shape == (2, 10)


def always(action):
    return lambda td: td.set("action", torch.full((2,), action))


@pytest.mark.parametrize("compile", MODES)
@pytest.mark.filterwarnings("error")
def test_an_assigned_policy_acts_from_the_next_batch_on_in_the_same_episodes(compile):
    collector = Collector(counting(False, 99), always(0), frames_per_batch=6, compile=compile)
    take(collector, 1)
    collector.policy = always(1)
    batch = take(collector, 1)
    assert batch["action"].all()
    assert batch["observation"][0].flatten().tolist() == [10, 11, 12]


def test_an_assigned_env_or_batch_size_takes_effect_or_is_refused():
    collector = Collector(counting(True, 99), frames_per_batch=4)
    take(collector, 1)
    collector.env, collector.frames_per_batch = CountingEnv(99, start=50, batch_size=(2,)), 2
    with pytest.warns(UserWarning, match="new episodes start"):
        batch = take(collector, 1)
    assert batch["observation"].flatten().tolist() == [50, 50]
    assert batch["collector", "traj_ids"].flatten().tolist() == [2, 3]
    collector.frames_per_batch = 3
    with pytest.raises(ValueError, match="multiple of the number of envs"):
        take(collector, 1)
    collector.env = CountingEnv(batch_size=(3,))
    with pytest.raises(ValueError, match="Make a new collector"):
        take(collector, 1)


def test_a_policy_has_no_say_in_is_init():
    def meddling(td):
        return always(0)(td).set("is_init", ~td["is_init"])

    batch = take(Collector(counting(True), meddling, frames_per_batch=8), 1)
    assert batch["is_init"][0].flatten().tolist() == [True, False, False, True]


@pytest.mark.parametrize("compile", MODES)
@pytest.mark.parametrize("backend", ["gymnasium", "native"])
def test_within_an_episode_each_root_is_bit_for_bit_the_last_next(backend, compile):
    data = take(pendulum(backend, compile=compile, init_random_frames=9), 6)
    starts, ids = data["is_init"][:, 1:, 0], data["collector", "traj_ids"]
    assert starts.equal(data["next", "done"][:, :-1, 0])
    assert starts.equal(ids.diff() != 0)
    assert data["observation"][:, 1:][~starts].equal(data["next", "observation"][:, :-1][~starts])


@pytest.mark.parametrize("backend", ["gymnasium", "native"])
def test_a_random_start_runs_in_the_policys_graphs_and_equals_eager(backend, native_turns):
    eager = take(pendulum(backend, init_random_frames=36), 4)
    collector = pendulum(backend, init_random_frames=36, compile="strict")
    batches = [take(collector, 2)]
    assert sum(native_turns) >= 8
    assert_same(torch.cat([*batches, take(collector, 2)], -1), eager, tolerance=2e-4)
    assert eager["action_log_prob"][:, :12].unique().tolist() == pytest.approx([-math.log(4)])
    assert max(graph.compilations for graph in collector._graphs.values()) == 1


def test_two_memories_under_one_key_are_refused():
    twice = TensorDictSequential(GRUModule(1, 1), GRUModule(1, 1))
    with pytest.raises(ValueError, match="Give each its own state_key"):
        next(iter(Collector(counting(True), twice, frames_per_batch=2)))


def test_a_copy_of_a_memory_that_does_not_run_is_not_refused():
    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.target = GRUModule(1, 1), GRUModule(1, 1)

        def forward(self, td):
            return self.online(td).set("action", torch.zeros(td.shape, dtype=torch.int64))

    agent = Agent()
    expected = CountingEnv(9).rollout(3, lambda td: agent(td))
    assert_same(CountingEnv(9).rollout(3, agent), expected)
    assert not agent.online._forward_pre_hooks
