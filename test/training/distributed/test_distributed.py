"""Two ranks on 127.0.0.1."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.collectors import Collector
from rlkit.data import minibatches
from rlkit.modules import MLP, Actor, StochasticActor, ValueOperator
from rlkit.objectives import ClipPPOLoss, SoftUpdate, TD3Loss
from rlkit.recipes import load_policy, ppo
from rlkit.recipes.common.configuring import configure
from rlkit.recipes.common.registry import find_recipe
from rlkit.specs import Bounded, Categorical
from rlkit.training import DataParallelLearner, Learner, SavedRun, all_gather, pool_advantages
from rlkit.training.distributed import ranks, summing
from rlkit.training.distributed.ranks import join

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"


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
            assert add_up.gather(torch.tensor([rank / 3])) == [
                torch.tensor(n / 3) for n in range(3)
            ]
            by_gloo = {each is torch.distributed.all_reduce for each in add_up._sums.values()}
            assert by_gloo == {apart or sys.platform != "linux"}
            torch.distributed.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError, match="lost contact"):
                add_up(message)

    (tmp_path / "elsewhere").mkdir(), (tmp_path / "memory").mkdir()
    assert job(work, ranks=3) == ["ok", -signal.SIGKILL, "ok"]
    assert not os.listdir(tmp_path / "memory")


@pytest.mark.parametrize("parts", [ppo_parts, pytest.param(td3_parts, marks=pytest.mark.slow)])
def test_bound_loops_equal_single_eager_updates(job, parts, native_turns):
    def learner(compile):
        torch.manual_seed(0)
        loss, options = parts()
        adam = torch.optim.Adam(loss.parameters(), 0.01)
        return DataParallelLearner(loss, adam, compile=compile, **options(loss))

    def work(rank):
        with join("cpu"):
            looped, single = learner("strict"), learner(False)
            batch = joined_batch(rank, parts is ppo_parts)
            torch.manual_seed(rank)
            outputs = looped.epochs(batch, 4, 3)
            torch.manual_seed(rank)
            passes = list(minibatches(batch, 4, 3))
            for part in pool_advantages(single.loss, passes) if parts is ppo_parts else passes:
                last = single.step(part)
            torch.testing.assert_close(weights(looped.loss), weights(single.loss))
            torch.testing.assert_close(outputs["grad_norm"], last["grad_norm"])
            assert (looped.updates, len(native_turns) >= 14) == (9, True)

            stack = torch.stack([batch[:4]] * 3)
            looped.steps(stack)
            stack["observation"][1] = torch.nan if rank else 0
            with pytest.raises(FloatingPointError, match="is nan" if rank else "of rank 1"):
                looped.steps(stack)
            assert (looped.updates, bool(weights(looped.loss).isfinite().all())) == (13, True)
            assert_same_on_both_ranks(weights(looped.loss))

    succeeds(job(work))


def test_a_loss_that_does_more_than_standardise_keeps_its_own_advantages(job):
    class Shifted(ClipPPOLoss):
        def advantage(self, rows):
            return super().advantage(rows) + self.normalize_advantage

    def work(rank):
        with join("cpu"):
            plain, batch = ppo_parts()[0], joined_batch(rank, discrete=True)
            own = Shifted(plain.actor, plain.critic, normalize_advantage=True)
            for loss, rows in (own, batch), (plain, batch.copy().set("mask", torch.arange(12) > 2)):
                for part in pool_advantages(loss, [rows]):
                    assert loss.normalize_advantage
                    assert part["advantage"].flatten().tolist() == list(range(12))

    succeeds(job(work))


@pytest.mark.parametrize("apart", [False, True])
def test_a_busy_rank_is_waited_for_and_a_silent_one_is_not(job, monkeypatch, tmp_path, apart):
    monkeypatch.setattr(ranks, "_BEAT_SECONDS", 0.1)
    monkeypatch.setenv("RLKIT_RANK_TIMEOUT", "1.5")
    if apart:
        monkeypatch.setattr(summing, "_SHARED_MEMORY", str(tmp_path / "none"))

    def work(rank):
        with join("cpu"):
            assert ranks.on_first_rank(lambda: time.sleep(2 * apart) or "done") == "done"
            (add_up := summing.AllReduce())(message := torch.ones(2))
            while rank and not (tmp_path / "given up").exists():
                time.sleep(0.05)
            if not rank:
                with pytest.raises(RuntimeError, match=r"silent.*RLKIT_RANK_TIMEOUT from 1\.5 s"):
                    add_up(message)
                (tmp_path / "given up").touch()

    succeeds(job(work))


@pytest.mark.parametrize("text", ["10m", "0", "nan", "inf"])
def test_a_bad_timeout_is_explained(monkeypatch, text):
    monkeypatch.setenv("RLKIT_RANK_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"RLKIT_RANK_TIMEOUT must be .* seconds, but is '{text}'"):
        ranks.timeout()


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
            batch = TensorDict(x=torch.randn(4, 2) + rank, offset=torch.zeros(4), batch_size=[4])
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
            # Two updates have each moved the running mean a tenth of the way.
            means = torch.stack(all_gather(batch["x"].mean(0)))
            torch.testing.assert_close(loss.norm.running_mean, 0.19 * means.mean(0))
            assert_same_on_both_ranks(loss.norm.running_var)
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


def test_machines_with_disks_of_their_own_resume_only_in_their_places(job, tiny, tmp_path):
    def work(rank):
        def on(*disks, **changes):
            os.chdir(tmp_path / disks[rank])
            return train(tiny(resume=True), **{"out": "run", "frames": 32} | changes)

        with join("cpu"):
            on("a", "b")
            on("c", "d", seed=1)
            for disks in ["b", "a"], ["new", "b"]:
                with pytest.raises(OSError, match="in use on the machine of rank 1, but rank 0"):
                    on(*disks)
            with pytest.raises(OSError, match="Rank 1 lacks its checkpoint run/ranks/1-1"):
                on("a", "new", frames=64)
            with pytest.raises(ValueError, match=r"of rank 1 in run is from another run"):
                on("a", "d", frames=64)
            os.chdir(tmp_path / "ab"[rank])
            config = configure(ppo, CARTPOLE, ["--out", "run", "--resume", "--frames", "64"])
            assert ppo.train(config)["frames"] == 64

    for name in "a", "b", "c", "d", "new":
        (tmp_path / name).mkdir()
    succeeds(job(work))
    assert sorted(os.listdir(tmp_path / "b" / "run")) == ["config.json", "ranks"]
    assert not os.listdir(tmp_path / "new")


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
def test_under_torchrun_a_killed_rank_restarts_the_job(tmp_path, loopback, assert_same_run):
    def start(out):
        meeting = loopback()
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command += [
            "--master-addr",
            "127.0.0.1",
            "--local-addr",
            "127.0.0.1",
            "--max-restarts",
            "1",
        ]
        command += [
            "--master-port",
            meeting["MASTER_PORT"],
            "-m",
            "rlkit",
            "train",
            "ppo",
            CARTPOLE,
        ]
        command += ["--backend", "native", "--frames", "8192", "--epochs", "2"]
        command += ["--checkpoint-seconds", "0.01", "--eval-episodes", "2"]
        command += ["--no-progress", "--resume", "--out", tmp_path / out]
        return subprocess.Popen(command, env=os.environ | meeting, stdout=subprocess.PIPE)

    with start("whole") as launcher:
        assert launcher.stdout.read().count(b"Mean return") == 1
    with start("parts") as launcher:
        while launcher.poll() is None and not list(tmp_path.glob("parts/ranks/1-3")):
            time.sleep(0.01)
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
        os.kill(int(children.split()[-1]), signal.SIGKILL)
        assert launcher.wait() == 0
    assert len(SavedRun(tmp_path / "parts").starts) == 2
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
