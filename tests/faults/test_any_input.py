"""Seeded searches over shapes, strides, offsets and dtypes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import epifuse
from epifuse._activations import ACTIVATIONS
from epifuse._ops.routing import FLOATS, HALVES
from support import TILINGS, assert_exact, check, eager, forced_tiling, runs

GUARD = 12345.0
activations = st.sampled_from(list(ACTIVATIONS))
sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 24, 33, 64])


def scattered(data, shape, dtype, device, scale=1.0):
    """Random values with their axes in any order, with gaps, at any offset, in a buffer of guard values."""
    order = data.draw(st.permutations(range(len(shape))))
    strides, step = [0] * len(shape), data.draw(st.sampled_from([1, 1, 1, 2]))
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis] + data.draw(st.sampled_from([0, 0, 1, 8]))
    offset = 64 + data.draw(st.sampled_from([0, 0, 1, 4, 8]))
    buffer = torch.full((offset + step + 64,), GUARD, dtype=dtype, device=device)
    torch.manual_seed(data.draw(st.integers(0, 9)))
    return buffer.as_strided(shape, strides, offset).copy_(scale * torch.randn(shape)), buffer


def assert_guards_whole(view, buffer):
    view.fill_(GUARD)
    assert (buffer == buffer.new_tensor(GUARD)).all()


@given(
    data=st.data(), shape=st.lists(sizes, min_size=1, max_size=4), dtype=st.sampled_from(FLOATS), activation=activations
)
def test_glu_into_out(device, data, shape, dtype, activation):
    shape = [size if math.prod(shape[:axis]) < 600 else 2 for axis, size in enumerate(shape)]
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    packed = [2 * size if axis == dim % len(shape) else size for axis, size in enumerate(shape)]
    (x, _), (out, buffer) = scattered(data, packed, dtype, device), scattered(data, shape, dtype, device)
    bias = scattered(data, [packed[dim]], dtype, device)[0] if data.draw(st.booleans()) else None
    options = {"bias": bias, "dim": dim, "gate_first": data.draw(st.booleans())}
    with runs("elementwise"):
        epifuse.glu(x, activation, out=out.fill_(math.nan), **options)
    assert_exact(out, epifuse.glu(x.contiguous(), activation, **options))
    if device == "cuda":
        assert_exact(out, eager(epifuse.glu, x, activation, **options))
    else:
        torch.testing.assert_close(
            out, eager(epifuse.glu, x, activation, **options), rtol=0.02, atol=0.01 if dtype in HALVES else 1e-5
        )
    assert_guards_whole(out, buffer)


@given(data=st.data(), shape=st.lists(sizes, min_size=1, max_size=3), activation=activations)
def test_elementwise_gradients(device, data, shape, activation):
    dim = data.draw(st.integers(0, len(shape) - 1))
    x, grad, bias = (scattered(data, each, torch.float32, device)[0] for each in (shape, shape, [shape[dim]]))

    def gradients():
        leaves = x.detach().requires_grad_(), bias.detach().requires_grad_()
        return torch.autograd.grad(epifuse.activate(leaves[0], activation, bias=leaves[1], dim=dim), leaves, grad)

    with runs("elementwise_backward"):
        torch.testing.assert_close(gradients(), eager(gradients), rtol=1e-4, atol=2e-4)


@given(
    data=st.data(),
    rows=st.lists(sizes, max_size=3),
    k=sizes,
    n=sizes,
    dtype=st.sampled_from(FLOATS),
    autocast=st.booleans(),
)
def test_linear_glu(device, data, rows, k, n, dtype, autocast):
    shapes = ([*rows, 8 * k if k < 10 else k], [2 * n, 8 * k if k < 10 else k], [2 * n])
    x, weight, bias = (scattered(data, shape, dtype, device)[0] for shape in shapes)
    weight.requires_grad_(data.draw(st.booleans()))
    with torch.autocast(device, torch.bfloat16, enabled=autocast), torch.set_grad_enabled(data.draw(st.booleans())):
        value, gate = torch.nn.functional.linear(x, weight, bias).chunk(2, -1)
        with runs() as ran:
            # ReLU and a product are exact on the CPU too.
            assert_exact(epifuse.linear_glu(x, weight, bias, activation="relu"), value * gate.relu())
    assert ran


@pytest.mark.hopper
@given(
    m=st.integers(1, 900),
    k=st.integers(1, 40),
    n=st.integers(1, 70),
    dtype=st.sampled_from(HALVES),
    tiling=st.sampled_from(TILINGS),
)
def test_hopper_on_any_size(m, k, n, dtype, tiling):
    x, weight, bias = (torch.randn(shape, device="cuda").to(dtype) for shape in ((m, 8 * k), (16 * n, 8 * k), 16 * n))
    expected = eager(epifuse.linear_glu, x, weight, bias, activation="softsign")
    with forced_tiling(tiling), runs("linear"):
        assert_exact(epifuse.linear_glu(x, weight, bias, activation="softsign"), expected)


@pytest.mark.gpu
@given(
    data=st.data(),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 90), st.integers(8, 150)),
    reach=st.integers(0, 15),
)
def test_norm_conv1d(data, shape, reach):
    norm = data.draw(st.sampled_from([None, "layer", "rms"]))
    inputs = [
        scattered(data, each, torch.float32, "cuda")[0] for each in (shape, (shape[2], 1, 2 * reach + 1), shape[2:])
    ]
    check(lambda *args: epifuse.norm_conv1d(*args, norm=norm), inputs, "norm_conv1d_backward", exact=False)
