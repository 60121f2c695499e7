import threading
from types import SimpleNamespace

from gymnasium.envs.classic_control import PendulumEnv

from rlkit import _timing
from rlkit.data import RandomSampler
from rlkit.objectives import SACLoss
from rlkit.recipes import sac


def test_time_is_charged_to_the_part_that_spends_it(tmp_path, monkeypatch):
    """The profile's clock moves only in a few methods, by another power of ten in each."""
    now = [0.0]
    monkeypatch.setattr(_timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)

    def spend(seconds, owner, name):
        method = getattr(owner, name)

        def slow(*args, **kwargs):
            now[0] += seconds
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)

    spend(1, PendulumEnv, "step")
    spend(10, RandomSampler, "draw")
    spend(100, SACLoss, "forward")
    spend(1000, sac.Config, "schedule_lr")
    config = sac.defaults(
        "Pendulum-v1", frames=32, init_random_frames=16, backend="gymnasium", compile=False,
        eval_episodes=1, curve_points=1, max_episode_steps=5, profile=True, out=str(tmp_path),
        num_envs=4, steps=4, updates_per_frame=0.5,
    )  # fmt: skip
    summaries = []
    thread = threading.Thread(target=lambda: summaries.append(sac.train(config)))
    thread.start()
    thread.join()
    spent = {part: seconds for part, seconds in summaries[0]["profile"].items() if seconds}
    assert spent.pop("evaluation") >= 5  # Its steps are not the simulator's.
    # The 8 updates draw their rows at once.
    assert spent == {"other": 2000, "update": 800, "simulator": 32, "buffer": 10}
    assert "policy" in summaries[0]["profile"]
