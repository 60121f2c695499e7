"""Two ranks on 127.0.0.1."""

import copy
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.collectors import Collector
from rlkit.envs import make_env
from rlkit.modules import MLP, Actor, StochasticActor, ValueOperator
from rlkit.objectives import ClipPPOLoss, SoftUpdate, TD3Loss
from rlkit.recipes import load_policy, ppo
from rlkit.recipes.common.registry import find_recipe
from rlkit.specs import Bounded, Categorical
from rlkit.training import DataParallelLearner, Learner, SavedRun, pool_advantages
from rlkit.training.checkpoints import folder as checkpoint_folder
from rlkit.training.distributed import summing
from rlkit.training.distributed.ranks import join

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture(scope="module", autouse=True)
def _warm():
    """The first use of these imports or compiles much. Done here, every fork inherits it."""
    torch.optim.Adam(nn.Linear(1, 1).parameters())
    make_env(PENDULUM, 2, "native").rollout(2)


@pytest.fixture
def job(tmp_path):
    """`job(work)` calls `work(rank)` in two processes, set up as torchrun does.

    It gives how each ended: with "ok", with a traceback, or with the signal that killed it.
    """

    def run(work, ranks=2):
        port, reports = free_port(), [tmp_path / f"outcome-{rank}" for rank in range(ranks)]

        def main(rank):
            os.environ.update(LOOPBACK, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            try:
                work(rank)
                reports[rank].write_text("ok")
            except BaseException:
                reports[rank].write_text(traceback.format_exc())

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=[rank]) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(120)
            return [p.exitcode or r.read_text() for p, r in zip(processes, reports, strict=True)]
        finally:
            for process, report in zip(processes, reports, strict=True):
                process.kill(), process.join(), report.unlink(missing_ok=True)

    return run


def succeeds(outcomes):
    assert set(outcomes) == {"ok"}, "\n".join(map(str, outcomes))


def train(config, **changes):
    return find_recipe(config.algorithm).train(replace(config, **changes))


def weights(loss):
    return torch.cat([p.detach().flatten() for p in loss.parameters()])


def assert_same_on_both_ranks(value):
    both = [torch.empty_like(value) for _ in range(2)]
    torch.distributed.all_gather(both, value)
    assert both[0].equal(both[1])


def ppo_parts():
    actor = StochasticActor(MLP(3, 2, []), Categorical(2))
    loss = ClipPPOLoss(actor, ValueOperator(MLP(3, 1, [])), normalize_advantage=True)
    return loss, lambda loss: {"max_grad_norm": 0.1}


def td3_parts():
    critics = [ValueOperator(MLP(4, 1, []), in_keys=["observation", "action"])]
    loss = TD3Loss(Actor(MLP(3, 1, []), Bounded(-1.0, 1.0, (1,))), critics, policy_noise=0.0)
    return loss, lambda loss: {"target_updater": SoftUpdate(loss, tau=0.5)}


def joined_batch(seed, discrete):
    torch.manual_seed(seed)
    after = {"observation": torch.randn(12, 3), "reward": torch.randn(12, 1)}
    after |= dict.fromkeys(["done", "terminated"], torch.zeros(12, 1, dtype=torch.bool))
    return TensorDict(
        observation=torch.randn(12, 3),
        action=torch.randint(2, [12]) if discrete else torch.rand(12, 1),
        action_log_prob=torch.full([12], -0.7),
        advantage=torch.arange(12.0)[:, None],  # The parts have different means.
        value_target=torch.randn(12, 1),
        next=after,
        batch_size=[12],
    )


@pytest.mark.parametrize(
    ("parts", "optimizer", "compile"),
    [
        (ppo_parts, torch.optim.SGD, False),
        (ppo_parts, torch.optim.Adam, "strict"),
        (td3_parts, torch.optim.Adam, False),
        pytest.param(td3_parts, torch.optim.Adam, "strict", marks=pytest.mark.slow),
        pytest.param(td3_parts, torch.optim.SGD, "strict", marks=pytest.mark.slow),
    ],
)
def test_an_update_equals_one_process_on_the_joined_batch(job, parts, optimizer, compile):
    def work(rank):
        with join("cpu"):
            torch.manual_seed(rank)
            loss, options = parts()
            learner = DataParallelLearner(
                loss, optimizer(loss.parameters(), 0.1), compile=compile, **options(loss)
            )
            twin = copy.deepcopy(loss)
            alone = Learner(twin, optimizer(twin.parameters(), 0.1), **options(twin))
            start = weights(loss)
            for seed in range(4):
                batch = joined_batch(seed, parts is ppo_parts)
                own = [(batch[4:] if rank else batch[:4]).clone()]
                for part in pool_advantages(loss, own) if parts is ppo_parts else own:
                    norm = learner.step(part)["grad_norm"]
                torch.testing.assert_close(norm, alone.step(batch)["grad_norm"])
                torch.testing.assert_close(weights(loss), weights(twin))
                assert_same_on_both_ranks(weights(loss))
            assert learner.compiled == bool(compile)
            assert torch.dist(start, weights(loss)) > 0.01

    succeeds(job(work))


@pytest.mark.parametrize("apart", [False, True])
def test_sums_are_right_on_one_machine_or_several_and_notice_a_death(job, tmp_path, apart):
    def work(rank):
        os.chdir(tmp_path / "elsewhere" if apart and rank == 2 else tmp_path)
        summing._SHARED_MEMORY = "/proc/self/cwd/memory"  # One name, which may lead to two places.
        with join("cpu"):
            add_up = summing.AllReduce()
            for turn, size in enumerate([5] * 6 + [1000] * 2):
                time.sleep(0.01 * (turn % 3 == rank))
                add_up(message := torch.full([size], turn * 10.0**rank))
                assert message.tolist() == [111 * turn] * size
            assert (add_up._sum is torch.distributed.all_reduce) == (
                apart or sys.platform != "linux"
            )
            torch.distributed.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError, match="lost contact"):
                add_up(message)

    (tmp_path / "elsewhere").mkdir(), (tmp_path / "memory").mkdir()
    assert job(work, ranks=3) == ["ok", -signal.SIGKILL, "ok"]
    assert not os.listdir(tmp_path / "memory")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rare = nn.BatchNorm1d(2), nn.Parameter(torch.ones(()))

    def forward(self, td):
        loss = self.norm(td["x"]).exp().mean() + td["offset"].mean()
        return TensorDict(loss=loss + 4 * self.rare if "rare" in td else loss)


@pytest.mark.parametrize("compile", [False, "strict"])
def test_ranks_stay_together_when_their_batches_differ_in_kind(job, compile):
    def work(rank):
        with join("cpu"):
            loss = Branches()
            adam = torch.optim.Adam(loss.parameters(), 0.25)
            learner = DataParallelLearner(loss, adam, compile=compile)
            batch = TensorDict(x=torch.randn(4, 2), offset=torch.zeros(4), batch_size=[4])
            batch.update({"rare": torch.ones(4)} if rank else {})
            learner.step(batch)
            assert loss.rare.item() == pytest.approx(0.75)
            before = learner.state_dict()
            # This loss is infinite although its gradient is finite.
            bad = batch.clone().set("offset", torch.full([4], torch.inf if rank else 0.0))
            with pytest.raises(FloatingPointError, match='"loss" is inf' if rank else "of rank 1"):
                learner.step(bad)
            torch.testing.assert_close(learner.state_dict()["loss"], before["loss"], rtol=0, atol=0)
            learner.step(batch)
            assert_same_on_both_ranks(weights(loss))
            assert {int(state["step"]) for state in adam.state.values()} == {2}

    succeeds(job(work))


def test_ppo_shares_weights_and_statistics_but_not_episodes(job, tiny, run_contents):
    config = tiny("ppo", PENDULUM)
    succeeds(job(lambda rank: train(config)))
    found = run_contents(config.out)
    assert (found["summary"]["frames"], found["summary"]["updates"]) == (128, 8)
    assert [row["frames"] for row in found["metrics"]] == ["32", "64", "96", "128"]
    for name in ("learner", "policy"):
        first, second = (
            {key: value for key, value in found[owner, name].items() if "_extra" not in key}
            for owner in ("checkpoint", "1")
        )
        assert first == second
    assert found["checkpoint", "collector"]["env"] != found["1", "collector"]["env"]
    assert found["checkpoint", "generator"] != found["1", "generator"]
    counts = [v for key, v in load_policy(config.out)[0].state_dict().items() if "count" in key]
    assert counts == [128 + 4, 128]  # Observations, with the first of four envs, and rewards.
    with pytest.raises(ValueError, match="has 2 rank"):
        train(config, resume=True)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("ppo", PENDULUM),
        *(
            pytest.param(name, PENDULUM if name != "dqn" else CARTPOLE, marks=pytest.mark.slow)
            for name in ("sac", "a2c", "reinforce", "dqn", "ddpg", "td3", "redq")
        ),
        pytest.param("pqn", CARTPOLE, marks=pytest.mark.slow),
        pytest.param("qmix", "TwoStep-v0", marks=pytest.mark.slow),
    ],
)
def test_a_job_resumes_exactly_after_a_signal_and_after_a_kill(
    job, tiny, at_frame, assert_same_run, run_contents, algorithm, env
):
    whole, parts = (tiny(algorithm, env, out, frames=192, resume=True) for out in ("a", "b"))
    succeeds(job(lambda rank: train(whole)))

    def terminated(rank):
        if rank:
            at_frame(64, lambda: signal.raise_signal(signal.SIGTERM))
        train(parts)

    assert all("SystemExit: 143" in outcome for outcome in job(terminated))

    def killed_between_the_ranks_saves(rank):
        def die(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)

        if not rank:
            at_frame(128, lambda: setattr(checkpoint_folder, "commit", die))
        train(parts, checkpoint_seconds=1e-9)

    first, second = job(killed_between_the_ranks_saves)
    assert (first, "Rank 1 lost contact" in second) == (-signal.SIGKILL, True)
    assert sorted(os.listdir(Path(parts.out, "ranks"))) == ["1-2", "1-3"]
    at_frame(96, lambda: 1 / 0)  # It must not go back further than it has to.
    succeeds(job(lambda rank: train(parts)))
    assert_same_run(whole.out, parts.out)
    found = run_contents(parts.out)
    assert found["checkpoint", "learner"] == found["1", "learner"]


@pytest.mark.filterwarnings("ignore:.*new episodes start")
def test_all_ranks_save_when_one_has_a_signal_or_an_envs_error(job, tiny, at_frame, run_contents):
    succeeds(job(lambda rank: train(tiny("ppo", PENDULUM, "source", frames=32))))
    source = str(Path(tiny().out).with_name("source"))
    options = {"init_from": source, "gamma": 0.5, "keep_best": True, "max_episode_steps": 4}
    config = tiny("ppo", PENDULUM, resume=True, **options)

    def warned(rank):
        at_frame(32 * rank, lambda: signal.raise_signal(signal.SIGUSR1))
        train(config)

    def broken(rank):
        at_frame(64 * rank, lambda: setattr(Collector, "_collect", lambda self: 1 / 0))
        train(config)

    assert all(f"SystemExit: {128 + signal.SIGUSR1}" in outcome for outcome in job(warned))
    first, second = job(broken)
    assert ("The env of rank 1 has failed" in first, "ZeroDivision" in second) == (True, True)
    assert SavedRun(config.out).state["done"] == 64
    succeeds(job(lambda rank: train(config, lr=1e-4)))
    found = run_contents(config.out)
    assert [row["frames"] for row in found["metrics"]] == ["32", "64", "96", "128"]
    assert found["checkpoint", "learner"] == found["1", "learner"]


def test_what_one_rank_refuses_stops_both(job, tiny, tmp_path):
    def work(rank):
        with join("cpu"):
            with pytest.raises(OSError, match="not an empty folder"):
                train(tiny(out="used"))
            with pytest.raises(ValueError, match="seed is 0 on rank 0 but 1 on rank 1"):
                train(tiny(seed=rank))
            with pytest.raises(ValueError, match="weights of rank 1 differ"):
                train(tiny(hidden_sizes=(4 + rank,)))

    (tmp_path / "used" / "notes").mkdir(parents=True)
    succeeds(job(work))
    assert not (tmp_path / "run").exists()


def test_a_recipe_must_say_that_it_is_data_parallel(monkeypatch):
    @dataclass(kw_only=True)
    class Mine(ppo.Config):
        algorithm = "mine"

    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="mine does not train on several ranks"):
        ppo.train(Mine(env=CARTPOLE))
    with pytest.raises(RuntimeError, match="needs a process group"):
        DataParallelLearner(loss := Branches(), torch.optim.Adam(loss.parameters()))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks through /proc")
def test_under_torchrun_a_killed_rank_fails_the_job_which_then_resumes(tmp_path, assert_same_run):
    def start(out):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
        command += ["--master-port", free_port(), "-m", "rlkit", "train", "ppo", CARTPOLE]
        command += ["--backend", "native", "--frames", "8192", "--epochs", "2"]
        command += ["--checkpoint-seconds", "0.01", "--eval-episodes", "2"]
        command += ["--no-progress", "--resume", "--out", tmp_path / out]
        return subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=subprocess.PIPE)

    with start("whole") as launcher:
        assert launcher.stdout.read().count(b"Mean return") == 1
    with start("parts") as launcher:
        while launcher.poll() is None and not list(tmp_path.glob("parts/ranks/1-3")):
            time.sleep(0.05)
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
        os.kill(int(children.split()[-1]), signal.SIGKILL)
        assert launcher.wait(25) != 0  # After 30 s, torchrun would kill the other rank itself.
    with start("parts") as launcher:
        assert launcher.wait() == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    summary = json.loads((tmp_path / "parts" / "summary.json").read_text())
    assert (summary["compiled"], summary["frames"]) == (True, 8192)


@pytest.mark.cuda
def test_one_rank_on_nccl_equals_a_learner(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")

    class Fit(nn.Linear):
        def forward(self, td):
            return TensorDict(loss=(super().forward(td["x"]) - 1).square().mean())

    def weights(kind, **options):
        torch.manual_seed(0)
        loss = Fit(3, 1).cuda()
        learner = kind(loss, torch.optim.Adam(loss.parameters(), 0.1), **options)
        for _ in range(4):
            learner.step(TensorDict(x=torch.randn(8, 3, device="cuda"), batch_size=[8]))
        assert learner.captured == bool(options)
        return loss.state_dict()

    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store, rank=0, world_size=1)
    try:
        torch.testing.assert_close(weights(DataParallelLearner, compile="strict"), weights(Learner))
    finally:
        torch.distributed.destroy_process_group()
