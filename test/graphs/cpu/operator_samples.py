"""For each operator that has a rule, a function that draws its arguments.

It takes the draws, a shape and a dtype. A dict at the end of its result holds keywords.
"""

import math

import torch
from engine_checks import DTYPES, FLOATS

SAMPLES = {}
BOOL = torch.bool


def sample(names, dtypes=DTYPES):
    def enter(function):
        SAMPLES.update(dict.fromkeys(names.split(), (function, dtypes)))

    return enter


def tensors(count, *rest):
    return lambda r, shape, dtype: [*(r.tensor(shape, dtype) for _ in range(count)), *rest]


def other(r, shape, dtype):
    return r.tensor(r.broadcastable(shape), dtype if r.random() < 0.7 else r.choice(DTYPES))


def pair(r, shape, dtype):
    return [r.tensor(shape, dtype), other(r, shape, dtype)]


def finite(r, shape, dtype):
    """For operators whose scalar and vector kernels in torch disagree on NaN and infinities."""
    tensor = r.tensor(shape, dtype)
    tensor._base.nan_to_num_(0.0, 9.0, -9.0)
    return tensor


def approximation(r):
    return {"approximate": r.choice(["none", "tanh"])}


def with_number(r, shape, dtype):
    return [r.tensor(shape, dtype), r.number(r.choice([dtype, torch.float32]))]


sample(
    "neg abs sign sgn reciprocal sqrt rsqrt log2 bitwise_not round floor ceil trunc exp expm1 log "
    "log1p tanh sigmoid sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc exp2 log10 "
    "logical_not isnan isinf relu clone zero zeros_like ones_like sum max min any all"
)(tensors(1))
sample("silu mish mean", FLOATS)(tensors(1))
sample("log_sigmoid_forward", FLOATS)(tensors(1))
sample("prod")(lambda r, shape, dtype: [r.tensor(shape[:1], dtype)])
BINARY = "mul div copysign remainder fmod bitwise_and bitwise_or bitwise_xor lt le gt ge eq ne"
sample(" ".join(f"{name}.Tensor" for name in BINARY.split()))(pair)
sample(" ".join(f"{name}.Scalar" for name in BINARY.split()))(with_number)


@sample("remainder.Tensor fmod.Tensor")
def _(r, shape, dtype):
    a, b = pair(r, shape, dtype)
    if b.is_floating_point():  # torch's vector kernel gives NaN where the quotient overflows.
        b._base.masked_fill_(b._base.abs() < 1e-30, 0)
    return [a, b]


sample(
    "maximum minimum clamp_min.Tensor clamp_max.Tensor logical_and logical_or logical_xor atan2 "
    "hypot logaddexp xlogy.Tensor pow.Tensor_Tensor floor_divide copy"
)(pair)
sample(
    "clamp_min clamp_max xlogy.Scalar_Other pow.Tensor_Scalar floor_divide.Scalar full_like "
    "fill.Scalar"
)(with_number)
sample("pow.Scalar")(lambda *given: with_number(*given)[::-1])
sample("fill.Tensor")(lambda r, shape, dtype: [r.tensor(shape, dtype), r.tensor([], dtype)])
sample("add.Tensor sub.Tensor rsub.Tensor")(
    lambda r, *given: [*pair(r, *given), {"alpha": r.choice([1, 1, 2])}]
)
sample("add.Scalar sub.Scalar rsub.Scalar")(lambda r, *given: [*with_number(r, *given), 2])
for name, draw in (("div.Tensor_mode", pair), ("div.Scalar_mode", with_number)):
    sample(name)(
        lambda r, *given, draw=draw: [
            *draw(r, *given),
            {"rounding_mode": r.choice([None, "floor", "trunc"])},
        ]
    )
sample("lerp.Tensor", FLOATS)(tensors(3))
sample("lerp.Scalar", FLOATS)(lambda r, *given: tensors(2, r.choice([0.1, 0.9]))(r, *given))
sample("addcmul addcdiv")(tensors(3, {"value": 2}))
sample("clamp")(lambda r, *given: [*with_number(r, *given), r.choice([None, 3])])
sample("clamp.Tensor")(lambda r, *given: [*pair(r, *given), r.choice([None, other(r, *given)])])
sample("nan_to_num")(lambda r, *given: tensors(1, *r.choice([[], [1.0, 2.0, 3.0]]))(r, *given))
sample("logit", FLOATS)(lambda r, *given: tensors(1, r.choice([None, 0.01]))(r, *given))
sample("logit_backward", FLOATS)(
    lambda r, s, d: [r.tensor(s, d), finite(r, s, d), r.choice([None, 0.01])]
)
sample("where.self")(lambda r, shape, dtype: [r.tensor(shape, BOOL), *pair(r, shape, dtype)])
sample("masked_fill.Scalar")(lambda r, s, d: [r.tensor(s, d), r.tensor(s[1:], BOOL), r.number(d)])
sample("masked_fill.Tensor")(lambda r, s, d: [r.tensor(s, d), r.tensor(s, BOOL), r.tensor([], d)])

sample("tanh_backward sigmoid_backward silu_backward mish_backward", FLOATS)(tensors(2))
sample("threshold_backward", FLOATS)(tensors(2, 0))
sample("leaky_relu", FLOATS)(tensors(1, 0.1))
sample("leaky_relu_backward", FLOATS)(tensors(2, 0.1, False))
sample("hardtanh", FLOATS)(tensors(1, -1, 2))
sample("hardtanh_backward", FLOATS)(lambda r, s, d: [r.tensor(s, d), finite(r, s, d), -1, 2])
sample("softplus", FLOATS)(tensors(1, 2, 5))
sample("softplus_backward", FLOATS)(tensors(2, 2, 5))
sample("elu", FLOATS)(tensors(1, 1.5, 1.1, 0.7))
sample("elu_backward", FLOATS)(
    lambda r, s, d: [r.tensor(s, d), 1.5, 1.1, 0.7, r.flag(), finite(r, s, d)]
)
sample("gelu", FLOATS)(lambda r, s, d: [finite(r, s, d), approximation(r)])
sample("gelu_backward", FLOATS)(
    lambda r, s, d: [finite(r, s, d), finite(r, s, d), approximation(r)]
)
for name, rest in (("mse_loss", []), ("huber_loss", [1.5]), ("smooth_l1_loss", [1.5])):
    for suffix, count in (("", 2), ("_backward", 3)):
        sample(name + suffix, FLOATS)(
            lambda r, *given, n=count, rest=rest: tensors(n, r.randrange(3), *rest)(r, *given)
        )
sample("binary_cross_entropy_with_logits", FLOATS)(
    lambda r, *given: tensors(2, None, None, r.randrange(3))(r, *given)
)


@sample("log_sigmoid_backward", FLOATS)
def _(r, shape, dtype):
    grad, x = r.tensor(shape, dtype), r.tensor(shape, dtype)
    r.bases.append(torch.ops.aten.log_sigmoid_forward(x.contiguous())[1].flatten().clone())
    return [grad, x, r.bases[-1].view(shape)]


sample("sum.dim_IntList amax amin any.dims all.dims")(
    lambda r, s, d: [r.tensor(s, d), r.dims(s), r.flag()]
)
sample("mean.dim logsumexp", FLOATS)(lambda r, s, d: [r.tensor(s, d), r.dims(s), r.flag()])
sample("prod.dim_int max.dim min.dim any.dim all.dim")(
    lambda r, s, d: [r.tensor(s, d), r.dim(s), r.flag()]
)
sample("argmax argmin")(lambda r, s, d: [r.tensor(s, d), r.choice([None, r.dim(s)]), r.flag()])
sample("var.correction std.correction", FLOATS)(
    lambda r, s, d: [r.tensor(s, d), r.dims(s), {"correction": r.choice([None, 0])}]
)
sample("linalg_vector_norm", FLOATS)(
    lambda r, s, d: [r.tensor(s, d), r.choice([1, 2, 2, math.inf]), r.dims(s)]
)
sample("cumsum")(lambda r, s, d: [r.tensor(s, d), r.dim(s)])
sample("sort.stable")(
    lambda r, s, d: [r.tensor(s, d), {"stable": True, "dim": r.dim(s), "descending": r.flag()}]
)
sample("sort")(lambda r, s, d: [r.tensor(s[:1] or [1], torch.int64, (0, 10**9)), -1, r.flag()])
sample("_softmax _log_softmax", FLOATS)(lambda r, s, d: [r.tensor(s, d), r.dim(s), False])
sample("_softmax_backward_data _log_softmax_backward_data", FLOATS)(
    lambda r, s, d: tensors(2, r.dim(s), d)(r, s, d)
)


@sample("native_layer_norm", FLOATS)
def _(r, _, dtype):
    shape = r.shape(1)
    inner = shape[r.randrange(len(shape)) :]
    affine = [r.choice([None, r.tensor(inner, dtype)]) for _ in range(2)]
    return [r.tensor(shape, dtype), inner, *affine, 0.1]


@sample("native_layer_norm_backward", FLOATS)
def _(r, _, dtype):
    shape = [*r.shape()[:2], r.size()]
    for _ in range(2):  # torch takes it for granted that the statistics are contiguous.
        r.bases.append(torch.rand(math.prod(shape[:-1]), dtype=dtype))
    moments = [base.view(*shape[:-1], 1) for base in r.bases[-2:]]
    affine = [r.tensor(shape[-1:], dtype) for _ in range(2)]
    return [*tensors(2)(r, shape, dtype), shape[-1:], *moments, *affine, [True, r.flag(), True]]


sample("_to_copy")(lambda r, s, d: [r.tensor(s, d, (0, 100)), {"dtype": r.choice(DTYPES)}])
sample("zeros ones")(lambda r, shape, dtype: [shape, {"dtype": dtype}])
sample("full")(lambda r, shape, dtype: [shape, r.number(dtype), {"dtype": dtype}])
sample("new_zeros new_ones")(lambda r, shape, dtype: [r.tensor([2], dtype), shape])
sample("new_full")(lambda r, shape, dtype: [r.tensor([2], dtype), shape, r.number(dtype)])
sample("scalar_tensor")(lambda r, _, dtype: [r.number(dtype), {"dtype": dtype}])
sample("arange")(lambda r, _, dtype: [r.size(), {"dtype": dtype}])
sample("arange.start")(lambda r, _, dtype: [3, 3 + r.size(), {"dtype": dtype}])
sample("arange.start_step", FLOATS)(lambda r, _, dtype: [1.5, -r.size(), -0.3, {"dtype": dtype}])
sample("linspace", FLOATS)(lambda r, _, dtype: [-1.5, 4, r.size(), {"dtype": dtype}])
sample("stack")(lambda r, s, d: [tensors(r.randint(1, 3))(r, s, d), r.dim([*s, 1])])
sample("flip")(lambda r, s, d: [r.tensor(s, d), r.dims(s)])
sample("roll")(lambda r, s, d: [r.tensor(s, d), [r.randint(-9, 9)], [r.dim(s)]])
sample("repeat")(lambda r, s, d: [r.tensor(s, d), [r.randint(1, 3) for _ in range(len(s) + 1)]])
sample("constant_pad_nd")(
    lambda r, s, d: [r.tensor(s, d), [r.randint(-1, 3) for _ in 2 * s[:2]], r.number(d)]
)


def resized(shape, dim, size):
    return [size if i == dim % len(shape) else n for i, n in enumerate(shape)]


def along(names, dtypes=DTYPES):
    """For operators that need a dimension."""

    def enter(function):
        sample(names, dtypes)(lambda r, _, dtype: function(r, s := r.shape(1), dtype, r.dim(s)))

    return enter


@along("cat")
def _(r, shape, dtype, dim):
    kinds = [dtype, dtype, r.choice(DTYPES)][: r.randint(1, 3)]
    return [[r.tensor(resized(shape, dim, r.choice([0, 1, 3, 8])), k) for k in kinds], dim]


@along("slice_backward")
def _(r, shape, dtype, dim):
    ends = [r.randint(-3, 2), r.choice([-1, 2**62]), r.randint(1, 2)]
    length = len(range(shape[dim])[slice(*ends)])
    return [r.tensor(resized(shape, dim, length), dtype), shape, dim, *ends]


@along("select_backward")
def _(r, shape, dtype, dim):
    rest = [n for i, n in enumerate(shape) if i != dim % len(shape)]
    return [r.tensor(rest, dtype), shape, dim, r.choice([0, -1])]


def gathering(r, shape, dtype, dim):
    picked = resized([max(1, n - r.flag()) for n in shape], dim, r.size())
    return [r.tensor(shape, dtype), dim, r.indices(picked, shape[dim])]


def scattering(r, shape, dtype, dim):
    x, _, indices = gathering(r, shape, dtype, dim)
    return [x, dim, indices, r.tensor([n + r.flag() for n in indices.shape], dtype)]


def selecting(r, shape, dtype, dim):
    return [r.tensor(shape, dtype), dim, r.indices([r.size()], shape[dim])]


def indexing(r, shape, dtype, dim):
    common, dims = r.shape()[:2], {dim % len(shape), r.randrange(len(shape))}
    indices = [
        r.indices(r.broadcastable(common), n, negative=True) if i in dims else None
        for i, n in enumerate(shape[: max(dims) + 1])
    ]
    return [r.tensor(shape, dtype), indices]


along("gather")(gathering)
along("scatter.src scatter_add")(scattering)
along("scatter.value")(lambda r, *given: [*gathering(r, *given), 1])
along("index_select")(selecting)
along("index.Tensor")(indexing)


@along("index_add")
def _(r, shape, dtype, dim):
    x, _, indices = selecting(r, shape, dtype, dim)
    return [x, dim, indices, r.tensor(resized(shape, dim, len(indices)), dtype), {"alpha": 2}]


@along("index_put _index_put_impl")
def _(r, shape, dtype, dim):
    if r.random() < 0.3:
        return [r.tensor(shape, dtype), [r.tensor(shape[:1], BOOL)], r.tensor([], dtype), r.flag()]
    x, indices = indexing(r, shape, dtype, dim)
    picked = list(torch.ops.aten.index(x, indices).shape) if x.numel() else []
    # Which of several writes to one place lasts is not defined, so those all write one number.
    return [x, indices, r.tensor(r.broadcastable(picked) if (add := r.flag()) else [], dtype), add]


sample("embedding", FLOATS)(lambda r, s, d: [r.tensor([9, r.size()], d), r.indices(s[:2], 9)])
sample("embedding_dense_backward", FLOATS)(
    lambda r, s, d: [r.tensor([*s[:2], 5], d), r.indices(s[:2], 9), 9, r.choice([-1, 2]), False]
)


def factors(r, dtype, left, right):
    """Letters name the dimensions of the two factors."""
    sizes = {letter: r.choice([r.size(), r.size(), 64, 70]) for letter in "mkn"} | {"b": 3}
    result = [sizes[letter] for letter in dict.fromkeys(left + right) if letter != "k"]
    return result, [r.tensor([sizes[letter] for letter in side], dtype) for side in (left, right)]


def biased(r, result, pair):
    options = r.choice([{}, {}, {"beta": 0}, {"beta": 2, "alpha": 3}])
    return [r.tensor(r.broadcastable(result), pair[0].dtype), *pair, options]


for plain, with_bias, sides in (
    ("mm", "addmm", ("mk", "kn")),
    ("bmm", "baddbmm", ("bmk", "bkn")),
    ("mv", "addmv", ("mk", "k")),
    ("dot", "", ("k", "k")),
):
    sample(plain, [*FLOATS, torch.int64])(lambda r, _, d, sides=sides: factors(r, d, *sides)[1])
    sample(with_bias, FLOATS)(lambda r, _, d, sides=sides: biased(r, *factors(r, d, *sides)))

UNDEFINED = {"empty.memory_format", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
"""Those that give no particular values."""
