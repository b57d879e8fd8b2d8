import functools

import pytest
import torch
from hypothesis import settings

from epifuse._fuse import pace
from epifuse._ops import blas, proofs
from epifuse._ops.cache import open_cache

pytest.register_assert_rewrite("hazards", "models", "programs", "recordings", "support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# Else eager's float32 convolutions are no fair yardstick.
torch.backends.cudnn.allow_tf32 = False

# Most blocks here are too small to gain, and must run our kernels all the same. test_never_slower.py puts it back.
pace.is_wanted = functools.wraps(pace.is_wanted)(lambda: False)


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("hopper")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _start_afresh():
    open_cache()
    blas.forget_conditions()
    proofs._verdicts.clear()


@pytest.fixture
def cache(tmp_path):
    """An empty folder as the cache, and a process that knows no verdict or timing."""
    folder = tmp_path / "a cäche 缓存"
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("EPIFUSE_CACHE", str(folder))
        _start_afresh()
        yield folder
    _start_afresh()


@pytest.fixture
def set_backend(request):
    """`monkeypatch` may try to delete such a setting afterwards, since it is in no dict."""

    def put(backend, name, value):
        request.addfinalizer(functools.partial(setattr, backend, name, getattr(backend, name)))
        setattr(backend, name, value)

    return put
