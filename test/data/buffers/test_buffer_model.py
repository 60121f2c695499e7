"""Every storage with every sampler, against a list of rows and plain loops."""

import random
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tensordict import TensorDict

from rlkit.data import ReplayBuffer, SamplerWithoutReplacement, SliceSampler

GAMMA = 0.5


@dataclass
class Row:
    id: int
    stack: list  # The numbers of the frames.
    next_stack: list
    done: bool
    mass: float
    successor: "Row | None" = None


def pixels(stacks):
    return torch.tensor(stacks, dtype=torch.int16)[..., None].repeat(1, 1, 8)


def as_tensordict(rows):
    ids = torch.tensor([row.id for row in rows])
    agents = TensorDict(x=ids[:, None].repeat(1, 2).bfloat16(), batch_size=[len(rows), 2])
    after = {
        "pixels": pixels([row.next_stack for row in rows]),
        "reward": ids[:, None].double(),
        "done": torch.tensor([[row.done] for row in rows]),
    }
    now = pixels([row.stack for row in rows])
    return TensorDict({"id": ids, "pixels": now, "agents": agents, "next": after}, [len(rows)])


class Machine(RuleBasedStateMachine):
    def __init__(self, storage, sampler, same):
        super().__init__()
        self.storage, self.sampler, self.same = storage, sampler, same

    @initialize(
        capacity=st.integers(1, 14),
        n_step=st.sampled_from([None, 1, 3]),
        once=st.booleans(),
        lanes=st.integers(1, 3),
    )
    def start(self, capacity, n_step, once, lanes):
        self.capacity, self.n_step = capacity, n_step
        self.options = {"store_once": ["pixels"] if once else []}
        if n_step:
            self.options |= {"n_step": n_step, "gamma": GAMMA}
        self.buffer = self.build()
        self.rows, self.tails, self.drawn, self.largest = [], [None] * lanes, set(), 1.0
        self.alpha = getattr(self.buffer.sampler, "alpha", None)
        self.sliced = isinstance(self.buffer.sampler, SliceSampler)
        self.padded = getattr(self.sampler, "keywords", {}).get("pad")

    def build(self):
        return ReplayBuffer(self.storage(self.capacity), self.sampler(), **self.options)

    @property
    def alive(self):
        return {row.id % self.capacity: row for row in self.rows[-self.capacity :]}

    def step(self, lane, rng):
        last, number = self.tails[lane], len(self.rows)
        if last and not last.done and rng.random() < 0.9:
            stack = last.next_stack
        elif last and rng.random() < 0.5:
            stack = [*last.next_stack[1:], -number - 1]
        else:
            stack = rng.choice([[-number - 1] * 3, [*rng.choices(range(4), k=2), -number - 1]])
        after = [*(stack[1:] if rng.random() < 0.9 else rng.choices(range(4), k=2)), number]
        self.tails[lane] = Row(number, stack, after, rng.random() < 0.25, self.largest)
        if last and not last.done and stack == last.next_stack:
            last.successor = self.tails[lane]
        self.rows.append(self.tails[lane])

    @rule(
        time=st.sampled_from([1, 1, 2, 3, 5, 16]),
        lanes=st.sampled_from([None] * 8 + [1, 2, 5]),
        form=st.sampled_from(["batch", "flat", "items", "add"]),
        seed=st.integers(0, 999),
    )
    def write(self, time, lanes, form, seed):
        if lanes not in (None, len(self.tails)):
            self.tails = [None] * lanes
        lanes, rng = len(self.tails), random.Random(seed)
        for _ in range(time):
            for lane in range(lanes):
                self.step(lane, rng)
        data = as_tensordict(self.rows[-time * lanes :])
        if lanes > 1 or form == "batch":
            data = data.view(time, lanes).transpose(0, 1)
            assert torch.equal(self.buffer.extend(data), data["id"] % self.capacity)
        elif form == "add":
            assert [self.buffer.add(row) for row in data] == (data["id"] % self.capacity).tolist()
        else:
            self.buffer.extend(data if form == "flat" else list(data))
        data.zero_()  # The buffer has its own copy.

    def expected(self, row):
        taken = [row]
        while len(taken) < (self.n_step or 1) and taken[-1].successor:
            taken.append(taken[-1].successor)
        rows = as_tensordict([row, taken[-1]])
        expected = rows[0].set("next", rows[1]["next"])
        if self.n_step:
            total = sum(GAMMA**i * step.id for i, step in enumerate(taken))
            expected["next", "reward"] = torch.tensor([total], dtype=torch.float64)
            expected["next", "discount"] = torch.tensor([GAMMA ** len(taken)])
        return expected.set("index", torch.tensor(row.id % self.capacity))

    @rule(size=st.sampled_from([2, 4]))
    def sample(self, size):
        alive = self.alive
        starts = [row for row in alive.values() if row.successor or self.padded or not self.sliced]
        if not starts:
            with pytest.raises(ValueError, match=r"empty|slice_len"):
                self.buffer.sample(size)
            return
        sample = self.buffer.sample(size)
        rows = [alive[slot] for slot in sample["index"].flatten().tolist()]
        firsts = rows[::2] if self.sliced else rows
        if self.sliced:
            assert sample.shape == (size // 2, 2)
            assert all(row in starts for row in firsts)
            assert rows[1::2] == [row.successor or row for row in firsts]
            if self.padded:
                assert sample["mask"].tolist() == [[True, bool(row.successor)] for row in firsts]
            # Many draws find every start that is about as likely as the others.
            top = max(row.mass for row in starts)
            likely = {row.id for row in starts if row.mass > top / 4}
            found = set(self.buffer.sample(1000)["id"][:, 0].tolist())
            assert likely <= found <= {row.id for row in starts}
        if self.alpha:
            lowest = min(row.mass for row in starts)
            weights = torch.tensor([(lowest / row.mass) ** 0.4 for row in firsts])
            weights = weights.repeat_interleave(1 + self.sliced).view(sample.shape)
            torch.testing.assert_close(sample["priority_weight"], weights)
        if isinstance(self.buffer.sampler, SamplerWithoutReplacement):
            slots = set(sample["index"].tolist())
            assert len(slots - self.drawn) == len(rows) == min(size, len(alive) - len(self.drawn))
            self.drawn = set() if self.drawn | slots == set(alive) else self.drawn | slots
        expected = torch.stack([self.expected(row) for row in rows]).view(sample.shape)
        self.same(sample.exclude("mask", "priority_weight"), expected)
        sample.zero_()

    @precondition(lambda self: self.rows)
    @rule(updates=st.lists(st.tuples(st.integers(0, 13), st.floats(0, 9)), min_size=1, max_size=4))
    def reprioritize(self, updates):
        alive = self.alive
        updates = [(slot % len(alive), priority) for slot, priority in updates]
        for _ in range(2):  # The first may be taken for a late answer to an old sample.
            self.buffer.update_priority(*zip(*updates, strict=True))
        if self.alpha:
            for slot, priority in sorted(updates):
                alive[slot].mass = (priority + 1e-8) ** self.alpha
                self.largest = max(self.largest, alive[slot].mass)

    @rule(used=st.booleans())
    def restore(self, used):
        other = self.build()
        if used:
            other.extend(as_tensordict([Row(i, [i, 1, 7], [5, i, 9], True, 1) for i in range(9)]))
        state = self.buffer.state_dict()
        self.buffer.close()
        other.load_state_dict(state)
        self.same(other.state_dict(), state)
        self.buffer = other

    @invariant()
    def holds_the_newest_rows(self):
        assert len(self.buffer) == len(self.alive)
        if self.rows:
            self.same(self.buffer[:], as_tensordict([row for _, row in sorted(self.alive.items())]))


def test_a_buffer_behaves_like_a_list(parts, same):
    compare(*parts, same, examples=4)


@pytest.mark.slow
def test_every_storage_with_every_sampler_behaves_like_a_list(storage, sampler, same):
    compare(storage, sampler, same, examples=100)


def compare(storage, sampler, same, examples):
    run_state_machine_as_test(
        lambda: Machine(storage, sampler, same),
        settings=settings(
            max_examples=examples,
            stateful_step_count=20,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
