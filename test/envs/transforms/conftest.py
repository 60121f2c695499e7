import pytest
import torch

from rlkit._tensordicts import flatten, groups_of
from rlkit.envs import EnvBase
from rlkit.specs import Binary, Bounded, Categorical, Composite, Unbounded


class World(EnvBase):
    """No noise, and a bit of everything. Row `id` ends after `id + 3` steps.

    Agent 0 terminates after two steps. All observations depend on the actions taken.
    """

    native = True

    def __init__(self, ids=(0, 1, 2), device="cpu"):
        def agents(**leaves):
            return Composite(leaves, shape=2)

        ids = torch.tensor(ids)
        super().__init__(
            Composite(
                observation=Bounded(-1.0, 1.0, 3),
                pixels=Bounded(0, 255, (4, 6, 3), torch.uint8),
                sensors={"level": Categorical(9), "grid": Unbounded((2, 2), torch.float64)},
                allowed=Binary(3, torch.int8),
                agents=agents(view=Unbounded((2, 2)), charge=Bounded(0.0, 1.0, 2)),
            ),
            Composite(
                action=Bounded([-2.0, 0.0], [2.0, 10.0]),
                choice=Categorical(3),
                agents=agents(action=Bounded(0.0, 4.0, (2, 1))),
            ),
            Composite(reward=Unbounded(1), agents=agents(reward=Unbounded((2, 1)))),
            done_groups=["agents"],
            batch_size=ids.shape,
            device=device,
        )
        for name in ("id", "time", "x"):
            self.register_state(name, Unbounded(1))
        self.id = self.id + ids.unsqueeze(-1).to(device)

    def wave(self, *shape):
        steps = torch.arange(1, 1 + torch.Size(shape).numel(), device=self.device)
        return (self.x + 0.7 * steps).sin().reshape(*self.batch_size, *shape)

    def view(self):
        return {
            "observation": self.wave(3),
            "pixels": (127 + 127 * self.wave(4, 6, 3)).to(torch.uint8),
            "sensors": {"level": self.time.squeeze(-1).long(), "grid": self.wave(2, 2).double()},
            "allowed": (torch.arange(3, device=self.device) != self.time % 3).to(torch.int8),
            "agents": {"view": 3 * self.wave(2, 2), "charge": self.wave(2).abs()},
        }

    def _reset(self, mask):
        self.time, self.x = torch.zeros_like(self.time), self.x + self.id + 1
        return self.view()

    def _step(self, td):
        pushes = [td["action"], td["choice"].unsqueeze(-1), td["agents", "action"].squeeze(-1)]
        self.time = self.time + 1
        self.x = self.x + 0.05 * torch.cat(pushes, -1).sum(-1, keepdim=True)
        ends = self.time >= self.id + 3
        return {
            **self.view(),
            "reward": self.time - 2,
            "terminated": ends & (self.id == 1),
            "truncated": ends & (self.id != 1),
            ("agents", "reward"): 2 * self.wave(2, 1),
            ("agents", "terminated"): torch.stack([self.time >= 2, self.time < 0], -2),
        }


def reacting(env):
    """A deterministic policy whose every action depends on every observation, in order."""
    specs = env.specs

    def policy(td):
        total = 0
        for path, spec in specs.observation.leaves().items():
            value = td[path].double()
            value = value.reshape(*value.shape[: value.ndim - len(spec.shape)], -1)
            weights = torch.arange(value.shape[-1], device=value.device).cos()
            total = total + (value * weights).mean(-1) / (1 + value.abs().mean(-1))
        for path, spec in specs.action.leaves().items():
            share = total.sigmoid().reshape(total.shape + (1,) * len(spec.shape))
            if isinstance(spec, Bounded):
                low, high = spec.low.to(share), spec.high.to(share)
                td[path] = (low + share * (high - low)).to(spec.dtype)
            else:
                td[path] = (share * spec.n).long()
        return td

    return policy


def run(env, policy=None, steps=8):
    return env.rollout(steps, policy or reacting(env), break_when_any_done=False)


def assert_same(actual, expected):
    """Equal keys, groups, names, dtypes and, up to rounding, values."""
    assert set(actual.keys(True)) == set(expected.keys(True))
    assert (groups_of(actual), actual.names) == (groups_of(expected), expected.names)
    torch.testing.assert_close(flatten(actual), flatten(expected), atol=1e-4, rtol=1e-4)


@pytest.fixture(name="World")
def _world():
    return World


@pytest.fixture(name="reacting")
def _reacting():
    return reacting


@pytest.fixture(name="run")
def _run():
    return run


@pytest.fixture(name="assert_same")
def _assert_same():
    return assert_same
