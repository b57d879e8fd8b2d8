"""Other threads and streams get eager's values, and notice nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import epifuse
from epifuse import _native
from epifuse._fuse import trial
from epifuse._replay import recorder
from epifuse._replay.threads import with_no_device_sync
from recordings import Block, assert_replayed, on_a_waiting_gpu, warm
from support import assert_exact, randn


def data():
    return randn(2, 50, 128, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_server_with_several_threads(has_own_stream):
    block, inputs = Block().cuda().bfloat16(), [data() for _ in range(4)]
    expected = [block(x) for x in inputs]
    epifuse.fuse(block)
    block(inputs[0])
    torch.cuda.synchronize()
    everyone, before = threading.Barrier(4, timeout=60), _native.replays()

    @torch.no_grad()
    def serve(x):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            results = [block(x) for _ in range(40)]
            if everyone.wait() == 0:
                waiting.__exit__(None, None, None)
            results += [block(x) for _ in range(200)]
            torch.cuda.current_stream().synchronize()
        everyone.wait()
        return results

    waiting = on_a_waiting_gpu()
    with waiting, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(serve, inputs))
    assert _native.replays() - before >= 200
    assert all(
        torch.equal(torch.stack(ours), y.expand(240, *y.shape)) for ours, y in zip(results, expected, strict=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("other", [torch.cuda.synchronize, torch.cuda.empty_cache, torch.accelerator.synchronize, int])
def test_another_thread_during_a_capture(other, monkeypatch):
    def meddle():
        drawn = torch.randn(2**22, device="cuda") @ torch.ones(2**22, device="cuda")
        has_drawn.set()
        other()
        return drawn

    def with_company(*arguments):
        def late(*inputs):
            futures.append(pool.submit(meddle))
            assert has_drawn.wait(60)
            return arguments[0](*inputs)

        return capture(late, *arguments[1:])

    block, x, futures, has_drawn, capture = Block().cuda().bfloat16(), data(), [], threading.Event(), recorder._capture
    report = epifuse.fuse(block)
    monkeypatch.setattr(recorder, "_capture", with_company)
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        warm(lambda: block(x))
    (drawn,) = (each.result() for each in futures)
    assert_replayed(lambda: block(-x), 1, report)
    torch.manual_seed(1)
    assert_exact(drawn, meddle())


@pytest.mark.gpu
def test_a_recording_of_cudnns_kernels_goes_with_its_thread():
    block, x = Block().cuda().bfloat16(), data()
    report = epifuse.fuse(block)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(warm), lambda: block(x)).result()
        assert_replayed(lambda: block(x), 1, report)
    assert_exact(assert_replayed(lambda: block(x), 0), trial.as_eager(lambda: block(x)))


def test_no_capture_begins_while_another_thread_waits_for_the_device(monkeypatch):
    is_waiting, may_go = threading.Event(), threading.Lock()
    may_go.acquire()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: is_waiting.set() or True)
    monkeypatch.setattr(torch._C, "_cuda_emptyCache", may_go.acquire, raising=False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.cuda.empty_cache)
        is_waiting.wait(60)
        answers = [with_no_device_sync(lambda: "captured") for _ in range(200)]
        may_go.release()
    assert answers[-1] is None
    assert with_no_device_sync(lambda: "captured") == "captured"
