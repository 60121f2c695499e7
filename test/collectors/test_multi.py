"""What a MultiCollector delivers."""

import random
import threading
import time
import warnings
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, TensorDictSequential, set_interaction_type
from torch import nn

from rlkit.collectors import Collector, MultiCollector, evaluate
from rlkit.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from rlkit.envs import GymEnv, SerialEnv, Transform, TransformedEnv, VecNorm, make_env
from rlkit.modules import MLP, LSTMModule, StochasticActor
from rlkit.specs import Bounded, Composite, Unbounded
from rlkit.testing import CountingEnv, CountingGymEnv, assert_same

from .dials import Constant, act, actions, dial, take

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
multi = partial(MultiCollector, start_method="fork", timeout=60)
VERSION, IDS = ("collector", "policy_version"), ("collector", "traj_ids")
MODES = {"sync": {}, "async": {"sync": False}, "first": {"sync": False, "in_order": False}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
ordered_modes = pytest.mark.parametrize("sync", [True, False])


@ordered_modes
def test_it_gives_what_one_collector_gives_for_the_same_envs(sync):
    factory = partial(make_env, "Pendulum-v1", 2, "gymnasium", max_episode_steps=4)
    spec = Bounded(-2.0, 2.0, (1,))
    actor = TensorDictSequential(
        LSTMModule(3, 4), StochasticActor(MLP(4, 2, [4]), spec, in_keys=["features"])
    )
    serial = SerialEnv(3, factory)
    serial.set_seed(5)
    with (
        set_interaction_type(InteractionType.DETERMINISTIC),
        multi(3, factory, actor, frames_per_batch=18, total_frames=80, seed=5, sync=sync) as ours,
    ):
        batches = list(ours)  # All are kept, so none may be a view of what is reused.
        expected = take(Collector(serial, actor, frames_per_batch=90))
    assert (len(ours), len(batches), ours.frames, ours.env.batch_size) == (5, 5, 90, (6,))
    assert batches[-1].names == [None, "time"]
    found = torch.cat(batches, -1).exclude("collector")
    assert found["recurrent_state_h"][:, 3].all()
    assert_same(found.view(3, 2, 15), expected.exclude("collector"), tolerance=1e-5)


@every_mode
def test_episodes_have_distinct_ids_and_workers_distinct_streams(mode):
    def factory():
        return make_env("Pendulum-v1", 1, "gymnasium", seed=0, max_episode_steps=3)

    own, other, third = torch.Generator(), np.random.default_rng(0), random.Random(0)

    def policy(td):
        draws = [torch.rand(()), torch.rand((), generator=own), other.random(), third.random()]
        draws = torch.tensor([[*draws, np.random.rand(), random.random()]])
        return td.set("action", torch.zeros(1, 1)).set("draws", draws)

    def rows(seed):
        frames = 18 if mode.get("in_order", True) else 9
        options = {"frames_per_batch": frames, "total_frames": 18, "seed": seed, **mode}
        with multi(2, factory, policy, **options) as collector:
            data = torch.cat(list(collector))
        return data[data[IDS][:, 0].argsort()]

    data = rows(0)
    assert len(data[IDS].unique()) == len(data["observation"][:, ::3, 0].unique()) == 6
    assert (data[IDS].view(6, 3).diff() == 0).all()
    assert len(data["draws"].unique()) == 18 * 6
    assert_same(data, rows(0))
    assert not torch.isin(rows(1)["observation"], data["observation"]).any()


def test_without_a_seed_it_follows_the_global_one():
    def first():
        with multi(2, lambda: GymEnv("Pendulum-v1"), frames_per_batch=4) as collector:
            return take(collector)["action"]

    torch.manual_seed(3)
    one, two = first(), first()
    torch.manual_seed(3)
    assert one.equal(first())
    assert len(torch.cat([one, two]).unique()) == 8


@pytest.mark.parametrize(("queue_size", "in_order"), [(1, True), (3, True), (2, False)])
def test_the_lag_is_bounded_the_version_true_and_no_weights_are_torn(queue_size, in_order):
    class Whole(Constant):
        def forward(self, td):
            return super().forward(td).set("spread", self.weight.max() - self.weight.min())

    policy, lags = Whole(200_000).share_memory(), []
    options = {"sync": False, "queue_size": queue_size, "in_order": in_order}
    with multi(2, dial, policy, frames_per_batch=4, total_frames=120, **options) as collector:
        for batch in collector:
            assert (batch["action"] == batch[VERSION] + 1).all()
            assert not batch["spread"].any()
            lags.append(collector.policy_version - batch[VERSION].min().item())
            policy.weight.data.add_(1)
        assert policy.weight.unique().tolist() == [31]
        assert sum(state["frames"] for state in collector.state_dict()["workers"]) == (
            120  # Nothing was gathered in vain.
        )
    assert not in_order or lags == [min(i, queue_size) for i in range(30)]


class Logged(CountingGymEnv):
    """Adds a byte to a file for each step, and waits while `gate` is missing."""

    def __init__(self, log, gate=None):
        super().__init__(1000)
        self.log, self.gate = log, gate

    def step(self, action):
        while self.gate and not self.gate.exists():
            time.sleep(0.01)
        with self.log.open("a") as file:
            file.write(".")
        return super().step(action)


@pytest.mark.parametrize(("options", "ahead"), [({}, 0), ({"sync": False, "queue_size": 3}, 3)])
def test_workers_run_ahead_unasked_but_only_so_far(options, ahead, tmp_path):
    log = tmp_path / "log"
    with multi(2, lambda: GymEnv(Logged(log)), frames_per_batch=10, **options) as collector:
        take(collector, 3)
        deadline = time.monotonic() + 30
        while log.stat().st_size < 10 * (3 + ahead) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert log.stat().st_size == 10 * (3 + ahead)
        assert collector.env.call("count") == [5 * (3 + ahead)] * 2
        assert take(collector, 5)["observation"][..., 0].tolist() == [list(range(15, 40))] * 2


def test_out_of_order_a_stuck_worker_holds_up_no_other(tmp_path):
    gates = [tmp_path / "gate", None]
    factories = [lambda gate=gate: GymEnv(Logged(tmp_path / "log", gate)) for gate in gates]
    with multi(2, factories, frames_per_batch=4, **MODES["first"]) as collector:
        data = take(collector, 9)
        assert data["observation"].flatten().tolist() == list(range(36))
        assert (data["collector", "worker"] == 1).all()
        gates[0].touch()
        collector.env.call("count")
        assert take(collector)["collector", "worker"].tolist() == [[0] * 4]  # The oldest is first.


@every_mode
def test_n_step_targets_and_slices_stay_within_one_env(mode):
    factories = [partial(CountingEnv, 99, start=100 * i, batch_size=(2,)) for i in range(3)]
    in_order = mode.get("in_order", True)
    steps = ReplayBuffer(LazyTensorStorage(999), n_step=3, gamma=0.5, seed=0)
    slices = ReplayBuffer(LazyTensorStorage(999), SliceSampler(slice_len=2), seed=0)
    with multi(3, factories, frames_per_batch=12 if in_order else 4, total_frames=72, **mode) as c:
        for batch in c:
            steps.extend(batch), slices.extend(batch)
    sample = steps.sample(2000)
    taken = sample["next", "observation"] - sample["observation"]
    assert (sample["next", "discount"] == 0.5**taken).all()
    assert (sample["next", "reward"] == 2 - 2 * 0.5**taken).all()
    windows = slices.sample(2000)["observation"][..., 0]
    assert (windows.diff() == 1).all()
    if in_order:  # Windows run on across batches of two steps.
        assert (taken == (12 - sample["observation"] % 100).clamp_max(3)).all()
        assert (windows[:, 0] % 100).unique().tolist() == list(range(11))


@every_mode
def test_warm_up_is_counted_over_all_workers_and_has_the_policys_keys(mode):
    def policy(td):
        return act(td, 7).set(("extra", "x"), torch.tensor(7, dtype=torch.bfloat16))

    options = {"frames_per_batch": 4, "total_frames": 24, "init_random_frames": 10, **mode}
    with multi(2, dial, policy, **options) as collector:
        data = take(collector, 6)
    assert (data["action"] != 7).sum() == 10
    assert (data["extra", "x"] == 7).all()
    assert not mode.get("in_order", True) or (data["action"][:, 5:] == 7).all()


@pytest.mark.parametrize("compile", [False, pytest.param("strict", marks=pytest.mark.slow)])
def test_groups_and_nested_keys_keep_their_shapes(compile):
    def team(**leaves):
        return Composite(team=Composite(leaves, shape=(3,)))

    def factory():
        observed = team(seen=Unbounded((3, 2)), nothing=Unbounded((3, 0)))
        specs = {"observation_spec": observed, "action_spec": team(move=Unbounded((3, 1)))}
        return CountingEnv(4, **specs, done_groups=["team"], batch_size=(2, 1))

    def policy(td):
        return td.set(("team", "move"), td["team", "seen"][..., :1])

    with multi(2, factory, policy, frames_per_batch=8, compile=compile) as collector:
        data = take(collector, 3).exclude("collector")
    assert data["team"].shape == data["next", "team"].shape == (4, 1, 6, 3)
    expected = factory().rollout(6, policy, break_when_any_done=False)
    assert_same(data, torch.cat([expected] * 2))


def test_keys_may_change_between_batches():
    class Talkative(Constant):
        def forward(self, td):
            return act(td, 0) if self.training else act(td, 1).set("why", torch.ones(2))

    policy = Talkative()
    with multi(2, dial, policy, frames_per_batch=4, sync=False) as collector:
        seen = []
        for batch in islice(collector, 9):
            seen.append((batch["action"].sum().item(), "why" in batch))
            policy.train(not 3 <= len(seen) < 6)
    assert seen == [(0, False)] * 4 + [(4, True)] * 3 + [(0, False)] * 2


class Level(CountingGymEnv):
    def step(self, action):
        return np.array([self.start], np.float32), *super().step(action)[1:]


@every_mode
def test_the_workers_have_one_normaliser(mode):
    def factory(level):
        return TransformedEnv(GymEnv(Level(9999, start=level)), VecNorm())

    def policy(td):
        return td.set("action", torch.tensor(0)).set("seen", td["observation"])

    factories = [partial(factory, 0), partial(factory, 2)]
    in_order = mode.get("in_order", True)
    options = {"frames_per_batch": 22 if in_order else 99, "total_frames": 198, **mode}
    with multi(2, factories, policy, **options) as collector:
        list(collector)
        moments = collector.inference_policy().transform[0].statistics()
        assert (moments.count, moments.mean.item()) == (200, pytest.approx(1))
        assert moments.var.item() == pytest.approx(1)
        collector.total_frames *= 2
        collector.env.eval()
        levels = torch.cat(list(collector))["next", "observation"]
        assert levels.round(decimals=5).unique().tolist() == [-1, 1]
        frozen = collector.inference_policy()
    assert frozen.transform[0].statistics().count == 200
    assert GymEnv(Level(start=8)).rollout(1, frozen)["seen"].item() == pytest.approx(7)


def test_statistics_that_a_factory_brings_are_counted_once():
    def factory():
        env = TransformedEnv(CountingEnv(9), VecNorm(["observation", "reward"]))
        env.transform[0].statistics().update(torch.zeros(50, 1))
        return env

    with multi(3, factory, Constant(), frames_per_batch=6, init_random_frames=99) as collector:
        take(collector, 2)
        norm = collector.inference_policy().transform[0]
    assert (norm.statistics().count, norm.statistics("reward").count) == (50 + 3 * 5, 3 * 4)


def test_a_warning_in_a_worker_is_given_in_the_parent():
    def policy(td):
        return act(td, td["observation"].item())

    with warnings.catch_warnings(action="default"):
        collector = multi(2, dial, policy, frames_per_batch=6, compile=True)
    with collector, pytest.warns(RuntimeWarning, match="cannot be compiled"):
        assert take(collector)["action"].tolist() == [[0, 1, 2]] * 2
    assert not collector.compiled


def test_bad_arguments_are_explained():
    def normalised():
        return TransformedEnv(dial(), VecNorm())

    lazy = nn.ModuleList([nn.LazyLinear(1)])
    cases = [
        (ValueError, "num_workers", 0, dial, {}),
        (TypeError, "factory", 2, dial(), {}),
        (ValueError, "3 factories", 2, [dial] * 3, {}),
        (ValueError, "sync=False", 2, dial, {"in_order": False}),
        (ValueError, "queue_size", 2, dial, {"sync": False, "queue_size": 0}),
        (ValueError, "seed", 2, dial, {"seed": -1}),
        (ValueError, "lazy", 2, dial, {"policy": lazy}),
        (TypeError, "takes a TensorDict", 1, dial, {"policy": MLP(1, 1)}),
        (TypeError, "Expected an rlkit env", 1, CountingGymEnv, {}),
        (ValueError, "number of envs, 3", 3, dial, {}),
        (ValueError, "equal specs", 2, [dial, CountingEnv], {}),
        (ValueError, "one normaliser", 2, [dial, normalised], {}),
        (ValueError, "around the batch", 2, lambda: SerialEnv(1, normalised), {}),
    ]
    for kind, text, workers, factory, options in cases:
        with pytest.raises(kind, match=text):
            multi(workers, factory, frames_per_batch=4, **options)


def test_the_env_in_the_parent_only_stands_in():
    class Locked(Transform):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

    def factory():
        return TransformedEnv(SerialEnv(2, dial), Locked())

    with multi(2, factory, Constant(), frames_per_batch=4) as collector:
        assert collector.env.action_spec == Unbounded(())
        assert collector.env.call("lengths") == [(3, 3)] * 4
        with pytest.raises(RuntimeError, match="belong to the workers"):
            evaluate(collector.env)
        with pytest.raises(ValueError, match="cannot be sent"):
            collector.inference_policy()
        assert actions(collector) == [1]


@pytest.mark.parametrize(
    ("backend", "start_method"),
    [
        ("native", "fork"),
        pytest.param("gymnasium", None, marks=pytest.mark.slow),
        pytest.param("native", None, marks=pytest.mark.slow),
    ],
)
def test_compiled_workers_equal_eager_ones(backend, start_method):
    def factory():
        return TransformedEnv(make_env("Pendulum-v1", 2, backend), VecNorm())

    actor, runs = StochasticActor(MLP(3, 2, [8]), Bounded(-2.0, 2.0, (1,))), []
    for compile in (False, "strict"):
        options = {"frames_per_batch": 16, "sync": False, "seed": 0, "compile": compile}
        with multi(2, factory, actor, start_method=start_method, **options) as collector:
            runs.append(take(collector, 4))
    assert collector.compiled
    assert_same(*runs, tolerance=1e-3)
