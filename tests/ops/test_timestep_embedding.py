import pytest
import torch
from diffusers.models.embeddings import get_timestep_embedding

import epifuse
from support import assert_exact, runs

OPTIONS = [
    {},
    {"flip_sin_to_cos": True, "downscale_freq_shift": 0},
    {"downscale_freq_shift": 0.3, "scale": 1000.1, "max_period": 777},
    {"downscale_freq_shift": 1.7, "scale": 0.01},
]


@pytest.mark.parametrize("dim", [0, 4, 5, 32, 255, 256, 320, 1000, 8192])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.float64], ids=str)
def test_matches_diffusers(device, dim, options, dtype):
    t = (torch.rand(37, device=device) * (1 if "scale" in options else 1000)).to(dtype)
    with runs(*["timestep_embedding"] * (dim > 0)):
        actual = epifuse.timestep_embedding(t, dim, **options)
    expected = get_timestep_embedding(t, dim, **options)
    if device == "cuda":
        assert_exact(actual, expected)
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=2.5e-4)  # two ulps of an angle of 1000


def test_any_shape_and_stride(device):
    t = torch.arange(24, device=device).view(2, 3, 4).permute(2, 0, 1)
    flat = epifuse.timestep_embedding(torch.arange(24, device=device), 6)
    assert_exact(epifuse.timestep_embedding(t, 6), flat[t])
    assert_exact(epifuse.timestep_embedding(t[1, 1, 1], 6), flat[17])
    assert_exact(epifuse.timestep_embedding(t[:, 0, 1], 6), flat[4:8])
    assert_exact(epifuse.timestep_embedding(t[0, 0, 1].expand(3), 6), flat[[4, 4, 4]])
    assert epifuse.timestep_embedding(t[:0], 6).shape == (0, 2, 3, 6)


def test_t_is_not_rounded_to_the_output_dtype(device):
    t = torch.tensor([936, 937], device=device)
    rows = epifuse.timestep_embedding(t, 256, dtype=torch.bfloat16)
    assert_exact(rows, epifuse.timestep_embedding(t, 256).bfloat16())
    assert not torch.equal(rows[0], rows[1])


def test_edge_cases(device):
    t = torch.tensor([1e5], device=device)
    assert epifuse.timestep_embedding(t, 1).tolist() == [[0.0]]
    torch.testing.assert_close(
        epifuse.timestep_embedding(t, 2, downscale_freq_shift=0)[0], torch.cat([t.sin(), t.cos()])
    )
    with pytest.raises(ValueError, match="downscale_freq_shift"):
        epifuse.timestep_embedding(t, 2)


def test_many_timesteps(device):
    t = torch.arange(70000, device=device)
    assert_exact(epifuse.timestep_embedding(t, 8)[-3:], epifuse.timestep_embedding(t[-3:], 8))


def test_a_gradient_takes_the_definition(device):
    t = torch.rand(3, device=device, requires_grad=True)
    with runs(never=["timestep_embedding"]):
        (grad,) = torch.autograd.grad(epifuse.timestep_embedding(t, 8).sum(), t)
    torch.testing.assert_close(grad, torch.autograd.grad(get_timestep_embedding(t, 8).sum(), t)[0])
