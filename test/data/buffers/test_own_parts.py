"""A user's sampler or storage gets what the built-in ones get, and the checks catch broken ones."""

import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.data import Draw, LazyTensorStorage, RandomSampler, ReplayBuffer, Sampler, Storage, audit
from rlkit.objectives import LossModule
from rlkit.testing import check_sampler, check_storage
from rlkit.training import Learner


class Ranked(Sampler):
    """Draws among the half of the rows with the highest priorities."""

    def setup(self):
        self.priorities = np.zeros(self.ring.capacity)

    def on_write(self, slots):
        self.priorities[slots] = 3

    def update_priority(self, slots, priorities):
        self.priorities[slots] = priorities

    def draw(self, batch_size, rng):
        best = np.argsort(self.priorities[: self.ring.size])[self.ring.size // 2 :]
        return Draw(rng.choice(best, batch_size), {"priority_weight": np.ones(batch_size)})

    def state_dict(self):
        return {"priorities": self.priorities}

    def load_state_dict(self, state):
        self.priorities = state["priorities"]


class Pairs(Sampler):
    needs_episodes = True

    def draw(self, batch_size, rng):
        slots, mask = self.ring.follow(rng.integers(self.ring.size, size=batch_size // 2), 2)
        return Draw(slots, {"mask": mask})


class Plain(Storage):
    def __init__(self, max_size):
        super().__init__(max_size)
        self.columns = {}

    def write(self, slots, rows):
        for key, values in rows.items():
            blank = values.new_zeros(self.max_size, *values.shape[slots.ndim :])
            self.columns.setdefault(key, blank)[torch.as_tensor(slots)] = values

    def read(self, slots, keys):
        return {key: self.columns[key][torch.as_tensor(slots)] for key in keys}

    def clear(self):
        self.columns = {}


def changed(base, **methods):
    return type("Broken", (base,), methods)


def test_the_built_in_samplers_pass(sampler):
    check_sampler(sampler)


def test_the_built_in_storages_pass(storage):
    check_storage(storage)


def test_parts_of_a_user_pass_and_work_together(steps):
    check_sampler(Ranked)
    check_sampler(Pairs)
    check_storage(Plain)
    with ReplayBuffer(Plain(8), Ranked(), 50, n_step=2, gamma=0.5, prefetch=1) as buffer:
        buffer.update_priority(buffer.extend(steps(range(4))), [9, 0, 0, 9])
        sample = buffer.sample()
        assert audit(buffer) == []
    assert sample["next", "reward"].unique().tolist() == [0.5, 3]
    assert (buffer.sampler.uses_priorities, Pairs().uses_priorities) == (True, False)
    assert sample["priority_weight"].dtype == torch.float32


class Centred(RandomSampler):
    """Subtracts the mean of the newest write's rewards, and refuses negative ones."""

    def check_rows(self, slots, rows, keys):
        rewards = rows[keys["reward"]]
        assert rewards.shape == (*slots.shape, 1)
        if rewards.min() < 0:
            raise ValueError("negative")
        self.offered = rewards.mean()

    def on_write(self, slots):
        self.mean = self.offered

    def relabel(self, rows, draw, storage, keys):
        rows[keys["reward"]] -= self.mean


def test_a_sampler_sees_every_write_and_relabels_every_sample():
    def paying(reward):
        return TensorDict(next={"pay": torch.full((2, 3, 1), reward)}, batch_size=[2, 3])

    buffer = ReplayBuffer(LazyTensorStorage(60), Centred(), 16, seed=0).set_keys(reward="pay")
    for reward in range(5):  # Enough like writes for the buffer to look for a shortcut.
        buffer.extend(paying(float(reward)))
    with pytest.raises(ValueError, match="negative"):
        buffer.extend(paying(-1.0))
    for sample in buffer.sample(), *buffer.sample_stacks(3)[0].unstacked():
        assert sample["next", "pay"][:, 0].tolist() == (sample["index"] // 6 - 4).tolist()
    assert buffer[:]["next", "pay"][:, 0].tolist() == [slot // 6 for slot in range(30)]


def draws(function):
    return changed(Sampler, draw=lambda self, size, rng: function(self.ring, size, rng))


def overwriting(self, batch_size, rng):
    slots = vars(self).setdefault("slots", np.zeros(batch_size, np.int64))
    slots[:] = rng.integers(self.ring.size, size=batch_size)
    return Draw(slots)


BROKEN_SAMPLERS = {
    "filled slots": draws(lambda ring, size, rng: Draw(rng.integers(ring.capacity, size=size))),
    "must return Draw": draws(lambda ring, size, rng: rng.integers(ring.size, size=size)),
    "slots' shape": draws(lambda ring, size, rng: Draw(np.arange(size), {"age": np.ones(1)})),
    "only the rng": draws(lambda ring, size, rng: Draw(torch.randint(ring.size, (size,)).numpy())),
    "leaves its episode": draws(lambda ring, size, rng: Draw(np.arange(size).reshape(-1, 2))),
    "needs_episodes": changed(Pairs, needs_episodes=False),
    "changed later": changed(Sampler, draw=overwriting),
    "Other priorities": changed(Ranked, update_priority=lambda *_: None),
    "restored buffer drew other": changed(Ranked, load_state_dict=lambda *_: None),
    "Saving and loading": changed(Ranked, state_dict=lambda self: {"priorities": object()}),
}


@pytest.mark.parametrize("message", BROKEN_SAMPLERS)
def test_a_broken_sampler_fails(message):
    with pytest.raises(AssertionError, match=message):
        check_sampler(BROKEN_SAMPLERS[message])


def sharing(self, slots, keys):
    if slots.shape == (1,):
        return {key: self.columns[key][slots[0] : slots[0] + 1] for key in keys}
    return Plain.read(self, slots, keys)


BROKEN_STORAGES = {
    r"read\(\[5\]\) gave a wrong": changed(Plain, read=sharing),
    "Reading one key gave": changed(
        Plain, read=lambda s, slots, _: Plain.read(s, slots, s.columns)
    ),
    "shape": changed(Plain, read=lambda self, slots, keys: Plain.read(self, slots.ravel(), keys)),
    "Writing and reading failed": changed(Plain, clear=lambda self: None),
    r"view\(6\)": changed(Plain, view=lambda self, size, keys: self.columns),
}


@pytest.mark.parametrize("message", BROKEN_STORAGES)
def test_a_broken_storage_fails(message):
    with pytest.raises(AssertionError, match=message):
        check_storage(BROKEN_STORAGES[message])


def test_a_storage_must_know_its_size():
    with pytest.raises(TypeError, match=r"super\(\).__init__"):
        ReplayBuffer(changed(Plain, __init__=lambda self: None)())


@pytest.mark.parametrize("options", [{}, {"n_step": 2, "gamma": 0.5, "store_once": "observation"}])
def test_stacks_hold_the_samples_that_would_come_in_turn(sampler, steps, same, options):
    together, in_turn = (ReplayBuffer(Plain(9), sampler(), 4, seed=0, **options) for _ in "ab")
    together.extend(steps(range(9)))
    in_turn.extend(steps(range(9)))
    samples = [batch for stack in together.sample_stacks(5) for batch in stack.unstacked()]
    assert len(samples) == (0 if together.sampler.uses_priorities else 5)
    for sample in samples:
        same(sample, expected := in_turn.sample())
        assert sample.names == expected.names
    together.transform = lambda sample: sample
    assert together.sample_stacks(5) == []


@pytest.mark.parametrize("sampler", [Pairs, Ranked])
def test_a_learner_replays_parts_of_a_user_as_a_plain_loop_would(steps, sampler):
    class Loss(LossModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, batch):
            error = (self.weight * batch["observation"] - batch["next", "reward"]).squeeze(-1)
            return TensorDict(loss=error.square().mean(), td_error=error.detach().abs())

    def build():
        buffer, loss = ReplayBuffer(Plain(9), sampler(), 4, seed=0), Loss()
        buffer.extend(steps(range(9)))
        return buffer, loss, Learner(loss, torch.optim.SGD(loss.parameters(), 0.005))

    buffer, replayed, learner = build()
    learner.replay(buffer, 6)
    buffer, looped, learner = build()
    for sample in itertools.islice(buffer, 6):
        buffer.update_priority(sample["index"], learner.step(sample)["td_error"])
    assert replayed.weight == looped.weight != 0


def test_the_checks_ask_for_a_maker_when_given_a_part():
    for check, part in [(check_sampler, RandomSampler()), (check_storage, LazyTensorStorage(4))]:
        with pytest.raises(TypeError, match="a class or a function"):
            check(part)
