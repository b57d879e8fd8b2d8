import pytest
import torch
from torch.utils._pytree import tree_leaves

from epifuse._compare import distance
from epifuse._program import nvrtc
from programs import Generated, Trained
from random_programs import RandomProgram
from support import differentiate

# Where eager itself sums in an order that we do not follow.
LIMITS = ("its rows are not aligned", "it sums along an axis that is not contiguous")
COARSE_PROOFS = tuple(
    f"{each}: the error has norm" for each in ("it does not have eager's bits", "its gradients are not eager's")
)


def is_all_rounding(program):
    """Whether a result or gradient cancels to nothing, as the sum of a normed row does."""
    pairs = zip(
        *(tree_leaves(differentiate(program.function, program.inputs, each)) for each in (None, torch.float64)),
        strict=True,
    )
    return any(x is not None and (truth.norm() < 1e-9 or distance(x.double(), truth.double())) for x, truth in pairs)


def checked(kind, device, batch, count):
    """Each program of the batch, once it has been held to eager, with a capability to compile it for."""
    for seed in range(batch * count, (batch + 1) * count):
        program = RandomProgram(seed, device, scale=40 if device == "cuda" and seed % 2 else 1)
        runner = kind(program.function)
        print(program.source)
        is_coarse = device == "cpu" or kind is Trained  # else the proof compares bits
        excuses = COARSE_PROOFS if is_coarse and is_all_rounding(program) else ()
        runner.check(*program.inputs, coarsest=program.dtype, limits=LIMITS + excuses)
        yield runner, (75, 86, 90, 120)[seed % 4]


@pytest.mark.parametrize("batch", range(12))
def test_random_programs(device, batch):
    count, launches = 50 if device == "cuda" else 10, 0
    for generated, capability in checked(Generated, device, batch, count):
        launches += generated.launches
        if device == "cpu":
            assert nvrtc.is_loaded()
            assert sum(each.compile(capability) for each in generated.programs) == generated.launches or generated.left
    assert launches >= count


@pytest.mark.parametrize("batch", range(12))
def test_the_gradients_of_random_programs(device, batch):
    count, launches = 30 if device == "cuda" else 8, 0
    for trained, capability in checked(Trained, device, batch, count):
        launches += trained.backward_launches
        if device == "cpu":
            assert nvrtc.is_loaded()
            assert sum(each.compile(capability) for each in trained.programs) >= trained.backward_launches
    assert launches >= count
