import signal
from types import SimpleNamespace

import pytest
from gymnasium.envs.classic_control import PendulumEnv

from rlkit.recipes import sac
from rlkit.training import Learner
from rlkit.training.runs import profiling


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no timer signal")
def test_time_is_charged_to_the_part_that_spends_it(tmp_path, monkeypatch):
    """The profile's clock moves only in the simulator and the update, which then ask for a look."""
    now = [0.0]
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(seconds, owner, name):
        method = getattr(owner, name)

        def slow(*args):
            now[0] += seconds
            signal.raise_signal(signal.SIGALRM)
            return method(*args)

        monkeypatch.setattr(owner, name, slow)

    spend(1, PendulumEnv, "step")
    spend(100, Learner, "_eager_step")
    before = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    config = sac.defaults(
        "Pendulum-v1", frames=32, init_random_frames=16, backend="gymnasium", compile=False,
        eval_episodes=1, profile=True, out=str(tmp_path),
    )  # fmt: skip
    profile = sac.train(config)["profile"]
    assert {part: s for part, s in profile.items() if s} == {"update": 800, "simulator": 32}
    assert signal.signal(signal.SIGALRM, before) == signal.SIG_IGN
