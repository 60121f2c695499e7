"""Random programs of views, writes and mixed operators, against eager torch."""

import math
import random

import pytest
import torch
from engine_checks import TARGETS, agrees


def dim_of(r, x):
    return r.randrange(x.ndim)


def part(r, x):
    """A slice with a step."""
    dim = dim_of(r, x)
    return x[(*[slice(None)] * dim, slice(r.randrange(x.shape[dim]), None, r.choice([1, 1, 2])))]


def like(r, x, pool):
    """One of the tensors, cut or stretched to the shape of `x`."""
    same = [y for y in pool if y.shape == x.shape]
    if r.random() < 0.6:
        return r.choice(same) if same else x
    y = r.choice(pool).flatten()
    if len(y) >= x.numel():
        return y[len(y) - x.numel() :].view(x.shape)
    return y[: x.shape[-1]].expand_as(x) if len(y) >= x.shape[-1] else y[0].expand_as(x)


def places(r, x, dim, pool):
    """Indices that are data. They come from the one input that holds whole numbers."""
    return pool.whole[r.randrange(8) :][:5] % x.shape[dim]


def product(r, x, pool):
    a = x.flatten(0, -2) if x.ndim > 1 else x[None]
    b = like(r, a, pool).t() if a.shape[0] < 70 else a[: a.shape[1]].t()
    return a @ b / a.shape[1]


# They keep values near 1, and are continuous, so that rounding decides nothing.
READS = [
    lambda r, x, pool: part(r, x),
    lambda r, x, pool: x.transpose(dim_of(r, x), dim_of(r, x)),
    lambda r, x, pool: x.reshape(-1, math.gcd(x.numel(), r.choice([2, 3, 8, 16]))),
    lambda r, x, pool: x.select(dim_of(r, x), -1).unsqueeze(0),
    lambda r, x, pool: x.flatten().unfold(0, min(3, x.numel()), 2),
    lambda r, x, pool: x.flip(dim_of(r, x)),
    lambda r, x, pool: x.clone(),
    lambda r, x, pool: x.contiguous(),
    lambda r, x, pool: x.clone().unsqueeze_(0).transpose_(0, -1).squeeze_(-1).unsqueeze(-1)[..., 0],
    lambda r, x, pool: (x + like(r, x, pool)) / 2,
    lambda r, x, pool: (x * like(r, x, pool)).tanh(),
    lambda r, x, pool: x.maximum(like(r, x, pool)).double().sin().float(),
    lambda r, x, pool: x.where(x > 0, 0.1 * x),
    lambda r, x, pool: x - x.mean(dim_of(r, x), keepdim=True),
    lambda r, x, pool: x.amax(dim_of(r, x), keepdim=True),
    lambda r, x, pool: x.softmax(dim_of(r, x)),
    lambda r, x, pool: torch.cat([x, like(r, x, pool)], dim_of(r, x)),
    lambda r, x, pool: x + torch.arange(x.shape[-1]) / x.shape[-1],
    lambda r, x, pool: x.index_select(dim := dim_of(r, x), places(r, x, dim, pool)),
    lambda r, x, pool: x.cummax(dim_of(r, x)).values,  # torch runs it.
    product,
]
WRITES = [
    lambda r, x, new, pool: x.copy_(new),
    lambda r, x, new, pool: x.lerp_(new, 0.3),
    lambda r, x, new, pool: x.mul_(new.tanh()),
    lambda r, x, new, pool: x.fill_(0.5),
    lambda r, x, new, pool: x.index_put_([i := places(r, x, 0, pool)], new[i] / 5, accumulate=True),
    lambda r, x, new, pool: torch.add(new, 0.1, out=x),  # torch runs it.
]


class Pool(list):
    whole = None


def program(seed, length):
    def function(whole, *inputs):
        r, pool = random.Random(seed), Pool(inputs)
        pool.whole = whole
        for _ in range(length):
            x = r.choice(pool[-3:] if r.random() < 0.6 else pool)
            if r.random() < 0.3 and not overlaps_itself(x):
                target = part(r, x) if r.random() < 0.5 else x
                r.choice(WRITES)(r, target, like(r, target, pool).clone(), pool)
            elif (y := r.choice(READS)(r, x, pool)).numel() <= 5000:
                pool.append(y)
        return r.sample(pool, 3) + pool[-2:]

    return function


def overlaps_itself(x):
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def check_program(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [[r.choice([1, 2, 3, 8, 16, 21]) for _ in range(r.randint(1, 3))] for _ in range(2)]
    inputs = [torch.randint(100, (16,)), *(torch.randn(r.choice(shapes)) for _ in range(4))]
    agrees(program(seed, r.choice([6, 20, 60])), inputs, [r.choice(TARGETS)], tolerance=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_agrees_with_torch(seed):
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 2040))
def test_many_random_programs_agree_with_torch(seed):
    check_program(seed)
