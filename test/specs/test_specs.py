import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rlkit.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    Unbounded,
    from_gymnasium,
    to_gymnasium,
)

INF = math.inf
LEAVES = [
    Unbounded((2, 3)),
    Unbounded((), torch.int64),
    Bounded(-1.0, [1.0, 5.0]),
    Bounded([0.0, -INF, -INF], [INF, 0.0, INF]),
    Bounded(0, 255, (2, 2), torch.uint8),
    Categorical(3),
    Categorical(4, (2,), start=-1),
    OneHot(3, (2, 3)),
    MultiCategorical([[2, 3], [4, 5]]),
    Binary(3),
]


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
@pytest.mark.parametrize("batch", [(), (5,), (2, 3)])
def test_samples_and_projections_are_in_the_spec(spec, batch):
    sample = spec.rand(batch)
    assert sample.shape == spec.zero(batch).shape == (*batch, *spec.shape)
    assert spec.is_in(sample)
    assert spec.project(sample).equal(sample)
    assert spec.is_in(spec.project(300 * torch.randn(sample.shape)))


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
def test_specs_are_immutable_values(spec):
    twin = pickle.loads(pickle.dumps(spec))
    assert twin == spec == copy.deepcopy(spec)
    assert hash(twin) == hash(spec)
    assert sum(spec == other for other in LEAVES) == 1
    with pytest.raises(AttributeError, match="immutable"):
        spec.shape = (7,)


def test_bounds_cannot_be_changed_from_outside():
    low = torch.zeros(2)
    spec = Bounded(low, 1.0)
    low -= 5
    spec.low.sub_(5)
    assert spec.low.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (Bounded(2, 4, (), torch.int64), [2, 3, 4]),
        (Categorical(3), [0, 1, 2]),
        (MultiCategorical(3), [0, 1, 2]),
    ],
)
def test_discrete_samples_are_uniform(spec, values):
    found, counts = spec.rand(9000).unique(return_counts=True)
    assert found.tolist() == values
    assert counts.tolist() == pytest.approx([3000] * 3, rel=0.06)
    assert spec.rand_log_prob(found).exp().tolist() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    "spec",
    [Unbounded(), Bounded(-1.0, 3.0), Bounded(1.0, INF), Bounded(-INF, 1.0), Bounded(-INF, INF)],
    ids=repr,
)
def test_the_density_of_random_values_matches_their_frequency(spec):
    sample = spec.rand(100_000)
    middle = sample.median()
    frequency = ((sample - middle).abs() < 0.1).float().mean() / 0.2
    assert spec.rand_log_prob(middle).exp().item() == pytest.approx(frequency.item(), rel=0.06)


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (Bounded(0.0, 1.0, 1), [1.5]),
        (Bounded(0.0, 1.0, 1), [math.nan]),
        (Bounded(0.0, INF, 1), [INF]),
        (Bounded(0.0, 1.0, 2), [0.5]),
        (Unbounded(1), [1]),
        (Categorical(2), -1),
        (MultiCategorical([2, 3]), [2, 2]),
        (OneHot(2), [True, True]),
        (Binary(1, torch.int64), [2]),
    ],
)
def test_values_outside_are_not_in(spec, value):
    assert not spec.is_in(torch.tensor(value))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bounded(1.0, 0.0), "must not exceed"),
        (lambda: Bounded([0.0, 0.0], 1.0, (3,)), "does not broadcast"),
        (lambda: Bounded(0, INF, (), torch.int64), "finite"),
        (lambda: Categorical(0), "at least 1"),
        (lambda: MultiCategorical([2, 0]), "at least 1"),
        (lambda: OneHot(3, (3, 2)), "must end in 3"),
        (lambda: Unbounded((-1,)), "negative"),
        (lambda: Unbounded(1, np.float32), "torch dtype"),
        (lambda: Unbounded(2).project(torch.zeros(3)), "does not end in"),
        (lambda: Composite(x=3), "must be a spec"),
        (lambda: Composite(x=Unbounded((2, 3)), shape=(3,)), "shape of its group"),
        (lambda: Composite(x=Unbounded()).set(("x", "y"), Unbounded()), "cannot nest"),
    ],
)
def test_impossible_specs_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_composites_nest_groups_and_never_change():
    team = Composite(x=Bounded(0.0, 1.0, (3, 2)), shape=(3,))
    spec = Composite({"team": team, ("deep", "er", "n"): Categorical(2)})
    sample = spec.rand((4,))
    assert (sample.batch_size, sample["team"].batch_size) == ((4,), (4, 3))
    assert spec.is_in(sample)
    assert not spec.is_in(sample.exclude("deep"))
    wider = spec.set(("team", "y"), Unbounded(3))
    assert wider["team"].shape == (3,)
    assert ("team", "y") in wider
    assert ("team", "y") not in spec
    assert wider.exclude(("team", "y")) == spec
    assert list(spec.exclude(("deep", "er", "n"))) == ["team"]
    with pytest.raises(KeyError, match=r'"team", "x"'):
        spec["x"]


def test_composites_project_a_copy():
    td = TensorDict(x=torch.tensor([3.0]), other=torch.tensor([9.0]))
    assert Composite(x=Bounded(0.0, 1.0, 1)).project(td).to_dict() == {"x": 1, "other": 9}
    assert td["x"] == 3


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2, 3)),
        spaces.Box(-INF, INF, (), np.float64),
        spaces.Box(np.float32([0, -INF]), np.float32([INF, 1])),
        spaces.Box(0, 255, (2, 2, 3), np.uint8),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary((2, 3)),
        spaces.Dict(z=spaces.Discrete(2), a=spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(4)])),
    ],
    ids=repr,
)
def test_spaces_survive_a_round_trip(space):
    assert to_gymnasium(from_gymnasium(space)) == space


def test_specs_without_a_twin_get_the_nearest_space():
    assert to_gymnasium(OneHot(3)) == spaces.Discrete(3)
    assert to_gymnasium(Categorical(3, (2,))) == spaces.MultiDiscrete([3, 3])
    assert to_gymnasium(Unbounded(1, torch.uint8)) == spaces.Box(0, 255, (1,), np.uint8)
    assert from_gymnasium(spaces.Box(0, 9, (1,), np.uint16)) == Bounded(0, 9, 1, torch.int32)


@pytest.mark.parametrize(
    "space",
    [spaces.Text(5), spaces.Graph(spaces.Box(0, 1), None), spaces.Sequence(spaces.Discrete(2))],
)
def test_spaces_of_no_fixed_shape_are_refused_by_name(space):
    with pytest.raises(TypeError, match=f"{type(space).__name__} space"):
        from_gymnasium(spaces.Dict(inner=space))
