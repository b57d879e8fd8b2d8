"""Gathers, integers and `arange`, over random shapes, strides and alignments."""

import random

import pytest
import torch
import torch.nn.functional as F

from epifuse._ops.routing import FLOATS
from epifuse._program import nvrtc
from epifuse._program.runner import places_of_indices
from hazards import assert_as_eager, assert_one_node
from programs import Generated, Trained, seeds, with_extremes
from support import misaligned, randn, run_python

WHOLE = (torch.int32, torch.int64)


def table(choose, where, rank):
    shape = [choose.choice([1, 2, 5, 8, 24]) for _ in range(rank)]
    return with_extremes(randn(*shape, device=where, dtype=choose.choice(FLOATS)), choose)


def scrambled(choose, x):
    order = choose.sample(range(x.dim()), x.dim())
    return choose.choice(
        [misaligned(x, choose.randrange(8)), x.permute(order).contiguous().movedim([*range(x.dim())], order)]
    )


def indices(choose, where, low, high, *shape, dtypes=WHOLE):
    return torch.randint(low, high, shape, device=where, dtype=choose.choice(dtypes))


@seeds(100)
def test_gather(where, seed):
    choose = random.Random(seed)
    x = scrambled(choose, table(choose, where, choose.randint(1, 4)))
    axis = choose.randrange(-x.dim(), x.dim())
    shape = [choose.choice([size, choose.randint(1, size)]) for size in x.shape]
    shape[axis] = choose.choice([1, 3, 16])
    index = scrambled(choose, indices(choose, where, 0, x.shape[axis], *shape, dtypes=[torch.int64]))
    Generated(lambda x, index: (x * 2).gather(axis, index) + 1).check(x, index, launches=1)


@seeds(100)
def test_whole_slices(where, seed):
    choose = random.Random(seed)
    x = table(choose, where, choose.randint(1, 4))
    axis, shape = choose.randrange(x.dim()), [choose.choice([2, 7, 16]) for _ in range(choose.randint(1, 2))]
    before, after = [slice(None)] * axis, [slice(None)] * (x.dim() - axis - 1)
    if choose.random() < 0.4:
        index = indices(choose, where, 0, x.shape[axis], 2 * shape[0])[::2]
        function, x = lambda x, index: x.index_select(axis, index) * 3, scrambled(choose, x)
    else:
        index, around = indices(choose, where, -x.shape[axis], x.shape[axis], *shape), choose.choice([before, [...]])
        rest = after if around == [...] else []
        function, x = lambda x, index: x[(*around, index, *rest)] * 3, misaligned(x, choose.randrange(8))
    Generated(function).check(x, index, launches=1)


@seeds(40)
def test_embeddings_and_their_norm_are_one_kernel(where, seed):
    choose = random.Random(seed)
    width, length = choose.choice([8, 20, 64, 768]), choose.randint(2, 9)
    words, places = randn(2, 11, width, device=where, dtype=choose.choice(FLOATS))

    def embedded(tokens, words, places):
        positions = torch.arange(2, tokens.shape[1] + 2, device=tokens.device)
        return F.layer_norm(F.embedding(tokens, words, padding_idx=0) + F.embedding(positions, places), [width])

    Generated(embedded).check(scrambled(choose, indices(choose, where, 0, 11, 3, length)), words, places, launches=1)


def test_a_weighted_sum_over_experts_is_one_kernel(device):
    def combined(rows, weights, order, is_idle):
        rows = (rows * weights[:, None]).masked_fill(is_idle, 0)
        return rows[order].view(6, 4, -1).sum(1)

    rows, weights = (randn(24, *rest, device=device, dtype=torch.bfloat16) for rest in ([64], []))
    Generated(combined).check(rows, weights, torch.randperm(24, device=device), weights[:, None] > 1, launches=1)


def test_what_feeds_the_experts_is_gathered_and_masked_at_once(device):
    def routed(x, experts):
        experts, order = experts.flatten().sort()
        rows, counts, is_idle = x[order // 2], experts.int(), (experts >= 3)[:, None]
        experts.clamp_(max=2)
        rows.masked_fill_(is_idle, 0)
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=x.device)
        return rows, counts, experts, places

    generated = Generated(routed)
    generated.check(randn(3, 16, device=device), torch.tensor([[5, 0], [2, 1], [4, 3]], device=device))
    assert len(generated.programs) == 1


@seeds(60)
def test_rolls_and_repeats(where, seed):
    choose = random.Random(seed)
    x = table(choose, where, choose.randint(2, 4))
    axes, counts = choose.sample(range(-x.dim(), 0), 2), [choose.randint(1, 3) for _ in range(x.dim() + seed % 2)]
    function = choose.choice(
        [
            lambda x: x.roll((-3, 50), axes),
            lambda x: torch.roll(x, shifts=1, dims=axes[0]),
            lambda x: x.movedim(*axes).repeat(*counts),
            lambda x: x.repeat_interleave(counts[0], axes[0]),
        ]
    )
    Generated(lambda x: function(x * 2) + 1).check(misaligned(x, choose.randrange(8)), launches=1)


@pytest.mark.parametrize("make", ["new_zeros", "zeros", "arange", "repeat"])
def test_a_size_that_is_a_tensor_is_read(device, make):
    def grown(x):
        count = torch.div(x.shape[0], 2, rounding_mode="trunc")
        made = getattr(x[:1], make)(count) if hasattr(x, make) else getattr(torch, make)(count, device=x.device)
        return torch.cat([x * 2, made + 1]).sin()

    Generated(grown).check(randn(12, device=device))


def test_the_rows_of_a_norm_are_gathered_once_they_are_stored(device):
    generated = Generated(lambda x, index: F.layer_norm(x, [16])[index] * 2)
    generated.check(randn(5, 16, device=device), torch.tensor([4, 0, 0], device=device), launches=2)


def test_an_index_that_is_itself_gathered_or_worked_out(device):
    def looked_up(x, order, levels):
        return x[order[(levels * 3).long()] // 2] * levels[:, None]

    generated, order = Generated(looked_up), torch.tensor([9, -4, 3], device=device)
    generated.check(randn(5, 16, device=device), order, torch.rand(40, device=device))
    assert "call" not in generated.plan()


def test_a_proof_keeps_whatever_decides_an_index():
    names = {3: ("mul", [1, 2]), 4: ("copy", [3, 3]), 5: ("gather", [0, 4]), 7: ("mul", [5, 6])}
    steps = {id_: type("Step", (), {"name": name, "inputs": inputs}) for id_, (name, inputs) in names.items()}
    assert places_of_indices(steps, [*names], [0, 1, 2, 6]) == {1, 2}


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_raises_on_the_cpu(index):
    generated, x = Generated(lambda x, index: x[index] * 2), randn(5, 8, device="cpu")
    generated.check(x, torch.tensor([4, -5]), launches=1)
    with pytest.raises(IndexError, match="out of bounds"):
        generated(x, torch.tensor([0, index]))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("index", [5, -1, 2**32])
def test_an_index_out_of_range_asserts_on_a_gpu(index):
    program = f"""
import torch, epifuse
model = torch.nn.Sequential(torch.nn.Embedding(5, 8), torch.nn.LayerNorm(8)).cuda().requires_grad_(False)
epifuse.fuse(model)
for last in 4, 4, {index}:
    model(torch.tensor([0, last], device="cuda")).sum().item()
"""
    errors = run_python(program, check=False).stderr
    assert "is_every_index_in_range" in errors
    assert "device-side assert" in errors


INTEGERS = {
    "sums": lambda a, b: -(a * b - 7).abs() + (3 - b),
    "division": lambda a, b: a // 7 + b % 5 + torch.floor_divide(b, 1),
    "bounds": lambda a, b: torch.maximum(a, b).clamp(-9, 2**20) + torch.minimum(a, b).clamp_max(3),
    "choices": lambda a, b: torch.where((a > 0) & (b != 1) | (a == -1), a, 4).masked_fill(b < 0, -100),
    "casts": lambda a, b: (a.int() + (b > 0).long()).long() * ((a % 99).float() * -0.7).int(),
    "moves": lambda a, b: F.pad(torch.cat([a + 1, b.to(a.dtype).expand_as(a)], -1), (1, 2), value=-3),
    "to floats": lambda a, b: (a + b).to(torch.bfloat16) * 2,
}


@pytest.mark.parametrize("name", INTEGERS)
@seeds(15)
def test_integers_wrap_round_as_in_eager(where, seed, name):
    choose = random.Random(seed)

    def hard(*shape):
        x = indices(choose, where, -50, 50, *shape)
        limits = torch.iinfo(x.dtype)
        for value in limits.min, limits.max, limits.max // 3:
            x[tuple(map(choose.randrange, shape))] = value
        return scrambled(choose, x)

    width, generated = choose.choice([7, 8, 32]), Generated(INTEGERS[name])
    a, b = hard(9, width), hard(choose.choice([1, 9]), width)
    generated.check(a, b)
    assert "call" not in generated.plan()


@pytest.mark.parametrize("dtype", [None, torch.int32, *FLOATS, torch.float64])
@pytest.mark.parametrize("bounds", [(700,), (3, 40), (0, 128, 2), (50, -9, -7)])
def test_arange(device, dtype, bounds):
    generated = Generated(lambda x: (torch.arange(*bounds, dtype=dtype, device=x.device) * 3 + 1, x))
    generated.check(randn(1, device=device), launches=1)


def test_a_mask_of_a_new_length_compiles_nothing(device):
    def causal(x, past):
        keys = torch.arange(past.shape[0] + x.shape[0], device=x.device)
        queries = torch.arange(x.shape[0], device=x.device) + past.shape[0]
        return keys.new_ones((), dtype=torch.bool) & (keys[None] <= queries[:, None])

    generated, sources = Generated(causal, dynamic=True), set()
    for new, old in (16, 24), (24, 40), (32, 56):
        generated.check(randn(new, device=device), randn(old, device=device), launches=1)
        sources.add(generated.programs[0].describe(source=True))
    assert len(sources) == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
def test_a_tensor_that_is_filled(device, dtype):
    def filled(x):
        return torch.cat([x.new_zeros(2, 8), torch.ones(1, 8, dtype=dtype, device=x.device), x, x.new_full((3, 8), 1)])

    Generated(filled).check(randn(4, 8, device=device).to(dtype), launches=1)


def test_the_kernels_compile():
    assert nvrtc.is_loaded()
    generated = Generated(lambda x, a, b: (x[INTEGERS["casts"](a, b) % 5] * 2, INTEGERS["division"](a, b)))
    generated.check(randn(5, 8, device="cpu"), torch.arange(8), torch.arange(8).int())
    assert generated.programs[0].compile(75) == generated.launches


@pytest.fixture
def in_training(monkeypatch):
    monkeypatch.setattr("epifuse._program.training.LARGE", 0)


@seeds(80)
def test_the_gradients_of_rolls_repeats_and_padding(where, seed, in_training):
    choose = random.Random(seed)
    x = table(choose, where, choose.randint(2, 4)).nan_to_num_(1, 2, -2)
    axes, counts = choose.sample(range(-x.dim(), 0), 2), [choose.randint(1, 3) for _ in range(x.dim() + seed % 2)]
    step, function = choose.choice(
        [
            ("gather", lambda x: x.roll((-3, 50), axes)),
            ("expand", lambda x: x.movedim(*axes).repeat(*counts)),
            ("expand", lambda x: x.repeat_interleave(counts[0], axes[0])),
            ("pad", lambda x: F.pad(x.movedim(*axes), (counts[0], 0, counts[1] - 1, 2), value=0.5)),
        ]
    )
    trained = Trained(lambda x: function(x * 2).sin())
    trained.check(misaligned(x, choose.randrange(8)))
    assert f"= {step}(" in trained.plan()


@pytest.mark.parametrize("use", [torch.add, torch.mul])
def test_a_frozen_table_is_gathered_inside_a_chain_that_trains(device, use, in_training):
    """Its one row is all that backward may pick, whatever it stands in for or is proved on."""
    frozen, index = randn(1, 16, device=device), torch.zeros(6, dtype=torch.int64, device=device)
    trained = Trained(lambda x: use(x * 2, frozen[index]) * 3)
    trained.check(randn(6, 16, device=device))
    assert "= gather(" in trained.plan()


GATHERS = {
    "index_select": lambda x, at: x.index_select(-1, at.flatten() % 5),
    "gather": lambda x, at: torch.gather(x, 0, at.abs()),
    "rows": lambda x, at: x[at],
    "columns": lambda x, at: x[..., at.int()],
}


@pytest.mark.parametrize("name", GATHERS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gather_whose_source_trains_stays_inside_its_span(device, name, create_graph):
    def story(t):
        block = t.block(lambda s, x, at: GATHERS[name](s.down(s.up(x).tanh()), at).sin() * 2)
        x, at = t.data(trains=True), torch.randint(-9, 9, (7, t.width), device=device)
        y = block(x, at)
        assert_one_node(t, y)
        (grad,) = torch.autograd.grad(y, x, torch.randn_like(y), create_graph=create_graph)
        return y, grad, torch.autograd.grad(grad.square().sum(), block.up.weight) if create_graph else ()

    assert_as_eager(story, device, "generated")
