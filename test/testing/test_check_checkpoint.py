from contextlib import contextmanager

import pytest
import torch
from tensordict import TensorDict

from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import make_env
from rlkit.testing import check_checkpoint
from rlkit.training import Learner


class Fit(torch.nn.Linear):
    def forward(self, td):
        return TensorDict(loss=super().forward(td["x"]).square().mean())


def rows():
    return TensorDict(x=torch.randn(4, 2), batch_size=[4])


def test_the_built_in_parts_pass():
    def extend_and_sample(buffer):
        buffer.extend(rows())
        return buffer.sample(3)

    check_checkpoint(lambda: ReplayBuffer(LazyTensorStorage(6)), extend_and_sample)
    check_checkpoint(
        lambda: Learner(loss := Fit(2, 1), torch.optim.Adam(loss.parameters())),
        lambda learner: learner.step(rows()),
    )
    check_checkpoint(
        lambda: Collector(make_env("Pendulum-v1", 2, "native"), frames_per_batch=4),
        lambda collector: next(iter(collector)),
    )


class Counter:
    count = 0

    def step(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Forgetful(Counter):
    def load_state_dict(self, state):
        self.count = 0


class StaleView(Counter):
    @contextmanager
    def held_state(self):
        yield {"count": 0}


class LoadsWhileChecking(Counter):
    check_state = Counter.load_state_dict


class AcceptsAnything(Counter):
    def check_state(self, state):
        return None


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Forgetful, "does not go on"),
        (StaleView, "differs from state_dict"),
        (LoadsWhileChecking, "changed the object"),
        (AcceptsAnything, "accepted a state"),
    ],
)
def test_a_broken_part_fails(broken, message):
    check_checkpoint(Counter, Counter.step)
    with pytest.raises(AssertionError, match=message):
        check_checkpoint(broken, Counter.step)
