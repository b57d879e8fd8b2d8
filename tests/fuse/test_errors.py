"""An error behaves as in eager, and a capture leaves the rest of the process alone."""

import contextlib
import ctypes
import gc
import logging
import random
import sys
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers.utils.output_capturing import CompileableContextVar

import epifuse
from epifuse import _pipeline
from epifuse._program import evaluating_on_the_cpu
from hazards import assert_as_eager, mlp, modes, outcome_of
from models import Quantised, module_of
from support import run_python, runs


def factor(covariance):
    """It raises for one that is negative, which only the real values can tell."""
    return torch.linalg.cholesky(covariance).sum()


def good_and_bad(device):
    return [sign * torch.eye(4, device=device) for sign in (1, -1, 1)]


REGIONS = {
    "no_grad": lambda device: torch.no_grad(),
    "inference_mode": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "sdpa_kernel": lambda device: sdpa_kernel([SDPBackend.FLASH_ATTENTION]),
}


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("edits", [False, True])
def test_an_error_inside_a_region_leaves_it(device, region, edits):
    def forward(s, x, covariance):
        h = F.dropout(mlp(s, x.add_(1) if edits else x))
        with REGIONS[region](device):
            scale = factor(covariance)
        return h * scale.clone()

    def story(t):
        block = t.block(forward)
        return [(outcome_of(lambda c=c: block(x := t.data(), c) + x), modes(device)) for c in good_and_bad(device)]

    assert_as_eager(story, device)


def catches(s, x, covariance):
    h = F.dropout(mlp(s, x)) + torch.randn_like(x)
    try:
        return h * factor(covariance)
    except RuntimeError:
        return h


def suppresses(s, x, covariance):
    h = F.dropout(mlp(s, x))
    with contextlib.suppress(RuntimeError):
        h = h * factor(covariance)
    return h


def tidies(s, x, covariance):
    s.started += 1
    try:
        return F.dropout(mlp(s, x)) * factor(covariance)
    finally:
        s.ended += 1


@pytest.mark.parametrize("forward", [catches, suppresses, tidies])
@pytest.mark.parametrize("how", ["plainly", "editing", "checkpointed"])
def test_a_try_inside_a_block(device, forward, how):
    def story(t):
        edited = how == "editing"
        block = t.block(lambda s, x, c: forward(s, x.add_(1) if edited else x, c), started=0, ended=0)

        def step(covariance):
            x = t.data()
            y = checkpoint(block, x, covariance, use_reentrant=False) if how == "checkpointed" else block(x, covariance)
            return x, y, torch.autograd.grad(y.square().sum(), block.up.weight)

        return [outcome_of(lambda c=c: step(c)) for c in good_and_bad(device)], block.started, block.ended

    assert_as_eager(story, device, because=None if how == "plainly" else "could not start again")


SETTING = CompileableContextVar("setting")


def sets_meanwhile(s, x, covariance):
    token = SETTING.set(2)
    try:
        return mlp(s, x) * factor(covariance) * SETTING.get()
    finally:
        SETTING.reset(token)


def sets_and_catches(s, x, covariance):
    token = SETTING.set(2)
    try:
        return mlp(s, x) * factor(covariance)
    except RuntimeError:
        return mlp(s, x)
    finally:
        SETTING.reset(token)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs CPython's table of handlers")
@pytest.mark.parametrize("forward", [sets_meanwhile, sets_and_catches])
def test_a_finally_that_only_resets_a_context_variable_suits_a_checkpoint(device, forward):
    def story(t):
        block = t.block(forward)

        def step(covariance):
            y = checkpoint(block, t.data(), covariance, use_reentrant=False)
            return y, torch.autograd.grad(y.square().sum(), block.up.weight)

        return [(outcome_of(lambda c=c: step(c)), SETTING.get()) for c in good_and_bad(device)]

    assert_as_eager(story, device, because=None if forward is sets_meanwhile else "could not start again")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("forward", [catches, suppresses, tidies])
def test_in_inference_a_block_that_edits_its_arguments_starts_again(device, forward, mode):
    def edits(s, x, overlapping, covariance):
        x += 1
        overlapping[:, :3].mul_(2)
        return forward(s, x.sub_(overlapping), covariance)

    def story(t):
        block = t.block(edits, started=0, ended=0)

        def step(covariance):
            rows = t.data(t.rows + 1, t.width)
            other = rows[-1:] if forward is catches else rows[:1].clone()
            return outcome_of(lambda: block(rows[:-1], other, covariance)), rows, other

        with mode():
            return [step(each) for each in good_and_bad(device)], block.started, block.ended

    assert_as_eager(story, device)


@torch.library.custom_op("epifuse_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * by * gain


scaled.register_fake(lambda x, by, gain: torch.empty_like(x))


def test_so_does_one_that_gives_an_expanded_argument_to_another_librarys_operator(device):
    def forward(s, x, by, covariance):
        x += torch.ops.epifuse_tests.scaled(x, by, s.gain)
        return catches(s, x, covariance)

    @torch.no_grad()
    def story(t):
        block, by = t.block(forward), t.data(1, t.width).expand(t.rows, -1)
        return [block(t.data(), by, each) for each in good_and_bad(device)]

    (report,) = assert_as_eager(story, device)
    assert report.capturing.graphs == 1


def test_running_out_of_memory_is_caught_inside_and_outside(device):
    def forward(s, x, count, retries):
        h = F.dropout(mlp(s, x))
        try:
            with torch.no_grad():
                scale = x[0, 0].expand(count, 2**20).cumsum(0)[0, 0].clone()
        except RuntimeError:
            if not retries:
                raise
            scale = 2
        return h * scale

    def story(t):
        block = t.block(forward)
        calls = (2**20, True), (2**20, False), (1, True)
        return [(outcome_of(lambda call=call: block(t.data(), *call)), modes(device)) for call in calls]

    assert_as_eager(story, device)


@pytest.mark.parametrize("edits", [False, True])
def test_a_layer_that_gives_a_subclass_in_a_block_that_draws(device, edits):
    def story(t):
        block = t.block(lambda s, x: F.silu(s.up(F.dropout(x.add_(1) if edits else x))) * 2)
        block.up.weight = nn.Parameter(block.up.weight.detach().as_subclass(Spreading), requires_grad=False)
        return [block(t.data()).as_subclass(torch.Tensor) for _ in range(2)]

    assert_as_eager(story, device, because="could not start again" if edits else "another kind of result")


class Spreading(Quantised):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(cls) if function is F.linear and type(result) is torch.Tensor else result


def test_a_hook_that_raises_fires_once(device):
    def forward(s, x):
        try:
            return F.silu(s.up(x)) * s.down(x)
        except KeyError:
            return x

    def story(t):
        block, fired = t.block(forward), []
        block.up.register_forward_hook(lambda *_: fired.append(1) or {1: None, 3: None}[len(fired)])
        return [block(t.data()) for _ in range(3)], len(fired)

    assert_as_eager(story, device)


def test_a_rare_branchs_draw_is_made_once(device):
    def forward(s, x, covariance):
        return -x if random.random() < 0.001 else mlp(s, x) * factor(covariance)

    @torch.no_grad()
    def story(t):
        block = t.block(forward)
        return [outcome_of(lambda c=c: block(t.data(), c)) for c in good_and_bad(device)]

    assert_as_eager(story, device)


def test_an_assertion_on_a_tensor(device):
    def forward(s, x):
        assert x.isfinite().all()
        return s.inner(x)

    def story(t):
        block = t.block(forward, inner=nn.Sequential(nn.Linear(t.width, 8), nn.GELU()))
        return [outcome_of(lambda k=k: block(t.data() / k)) for k in (1, 0, 1)]

    assert_as_eager(story, device)


def test_a_view_that_eager_refuses(device):
    def story(t):
        block = t.block(lambda s, x, flip: (flip(x * 2).tanh().view(-1) + 1).tanh())
        return [outcome_of(lambda f=f: block(t.data(), f)) for f in (torch.neg, torch.t)]

    assert_as_eager(story, device)


def while_capturing(monkeypatch, act):
    """Another thread acts in the middle of a capture."""
    rewrite = _pipeline.rewrite

    def interrupted(*arguments):
        thread = threading.Thread(target=act)
        thread.start(), thread.join()
        return rewrite(*arguments)

    monkeypatch.setattr(_pipeline, "rewrite", interrupted)


def test_another_threads_random_numbers_do_not_repeat(device, monkeypatch):
    def draw():
        return torch.rand(()).item(), torch.rand((), device=device).item(), random.random()

    def draws(fuses):
        torch.manual_seed(0), random.seed(0)
        found = []
        while_capturing(monkeypatch, lambda: found.append(draw()))
        epifuse.fuse(model) if fuses else found.append(draw())
        model(x)
        monkeypatch.undo()
        return [*found, draw()]

    model, x = module_of(lambda self, x: F.gelu(self.a(x))).to(device), torch.randn(3, 32, device=device)
    assert draws(False) == draws(True)


def test_another_threads_logs_and_warnings_arrive(monkeypatch, caplog):
    def speak():
        logging.getLogger("users").warning("logged")
        warnings.warn("warned", stacklevel=1)

    while_capturing(monkeypatch, speak)
    model = module_of(lambda self, x: F.gelu(self.a(x)))
    epifuse.fuse(model)
    with pytest.warns(UserWarning, match="warned"), runs("elementwise"):
        model(torch.randn(3, 32))
    assert caplog.messages == ["logged"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a symbol of libc10.so")
def test_pytorchs_own_log_is_not_silenced_beside_another_thread():
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    level, seen, done = ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level"), set(), threading.Event()

    def watch():
        while not done.is_set():
            seen.add(level.value)

    usual, x, thread = level.value, torch.randn(2**22), threading.Thread(target=watch)
    thread.start()
    for _ in range(20):
        epifuse.activate(x, "mish")
    done.set(), thread.join()
    assert seen == {usual}


@pytest.mark.slow
def test_distributions_still_check_their_arguments():
    program = """
import torch, epifuse
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
assert epifuse.fuse(model, example_inputs=torch.ones(2, 4)).fused
torch.distributions.Normal(0.0, -1.0)
"""
    assert "ValueError: Expected parameter scale" in run_python(program, check=False).stderr


def assert_ctrl_c_comes_out(call, where):
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == where:
            sys.setprofile(None)
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("where", ["guard", "__len__"], ids=["in Python", "in C++"])
def test_ctrl_c_in_a_guard_is_not_swallowed(where):
    class Scales(list):
        def __len__(self):
            return 1

    model = module_of(lambda s, x: F.gelu(s.a(x)) * s.scales[0], scales=Scales([2.0]))
    epifuse.fuse(model)
    model(torch.randn(3, 32)), model(torch.randn(4, 32))
    x = torch.randn(5, 32)
    assert_ctrl_c_comes_out(lambda: model(x), where)
    with runs("elementwise"):
        model(x)


def test_ctrl_c_as_a_program_calls_python_is_not_swallowed():
    model, x = module_of(lambda self, x: ((x * 2).tanh().cumsum(-1) + 1).tanh()), torch.randn(3, 32)
    epifuse.fuse(model)
    with torch.no_grad(), evaluating_on_the_cpu():
        model(x)
        assert_ctrl_c_comes_out(lambda: model(x), "_in_python")


def reads_the_host(s, x, covariance):
    return mlp(s, x) * covariance.sum().item()


@pytest.mark.parametrize("forward", [catches, reads_the_host, lambda s, x, c: (mlp(s, x) * 2).tanh() * factor(c) + 1])
@pytest.mark.parametrize("trains", [False, True])
def test_weights_go_with_a_model_that_has_failed(device, forward, trains):
    def story(t):
        block = t.block(forward)
        weight = weakref.ref(block.up.weight)
        gc.disable()
        try:
            for covariance in good_and_bad(device):
                with contextlib.suppress(RuntimeError), torch.set_grad_enabled(trains):
                    block(t.data(), covariance)
            del block
            assert weight() is None
        finally:
            gc.enable()

    assert_as_eager(story, device, because="")
