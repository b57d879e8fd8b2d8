import pytest

from epifuse._program import nvrtc
from programs import Generated, Trained
from random_programs import RandomProgram

# Where eager itself sums in an order that we do not follow.
LIMITS = ("its rows are not aligned", "it sums along an axis that is not contiguous")


def checked(kind, device, batch, count):
    """Each program of the batch, once it has been held to eager, with a capability to compile it for."""
    for seed in range(batch * count, (batch + 1) * count):
        program = RandomProgram(seed, device, scale=40 if device == "cuda" and seed % 2 else 1)
        runner = kind(program.function)
        print(program.source)
        runner.check(*program.inputs, coarsest=program.dtype)
        yield runner, (75, 86, 90, 120)[seed % 4]


@pytest.mark.parametrize("batch", range(12))
def test_random_programs(device, batch):
    count, launches = 50 if device == "cuda" else 10, 0
    for generated, capability in checked(Generated, device, batch, count):
        # On the CPU the proof can trip on a sum that cancels; `check` has then held the result to a fair bound.
        assert all(reason.startswith(LIMITS) or (device == "cpu" and "has norm" in reason) for reason in generated.left)
        launches += generated.launches
        if device == "cpu":
            assert nvrtc.is_loaded()
            assert sum(each.compile(capability) for each in generated.programs) == generated.launches or generated.left
    assert launches >= count


@pytest.mark.parametrize("batch", range(12))
def test_the_gradients_of_random_programs(device, batch):
    count, launches = 30 if device == "cuda" else 8, 0
    for trained, capability in checked(Trained, device, batch, count):
        assert all(reason.startswith(LIMITS) or "has norm" in reason for reason in trained.left), trained.left
        launches += trained.backward_launches
        if device == "cpu":
            assert nvrtc.is_loaded()
            assert sum(each.compile(capability) for each in trained.programs) >= trained.backward_launches
    assert launches >= count
