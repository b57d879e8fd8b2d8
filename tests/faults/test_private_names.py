"""A release of PyTorch may move any private name."""

import ast
import os
import re
from pathlib import Path

import pytest
import torch

import epifuse
from epifuse._replay import section
from support import run_python

PACKAGE = Path(epifuse.__file__).parent

# Each child imports epifuse afresh, and finds one name gone.
WITHOUT_EACH = """
import os, pkgutil, sys, traceback, warnings
import torch, torch._dynamo

torch.set_num_threads(1)
resolve = pkgutil.resolve_name

def without(gone):
    pkgutil.resolve_name = lambda name: resolve("torch:gone" if name == gone else name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        import epifuse
        model, x, y = torch.load(sys.argv[1], weights_only=False)
        torch.testing.assert_close(model(x), y)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU())
        x = torch.ones(2, 4, requires_grad=True)
        expected, report = model(x), epifuse.fuse(model)
        assert torch.equal(model(x), expected)
        epifuse.linear(x, model[0].weight, activation="silu").sum().backward()
    (warning,) = caught
    assert gone.replace(":", ".") in str(warning.message) and gone.replace(":", ".") in report.skipped[0].reason

for name in sys.argv[2:]:
    if not os.fork():
        try:
            without(name)
        except Exception:
            print(name, traceback.format_exc(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_without_any_one_of_them():
    text = (PACKAGE / "_torch.py").read_text()
    early = re.findall(r'_find\("([^"]+)"(?!, noted_in)', text)
    late = list(epifuse._torch._FOR_CAPTURE.values())
    assert len(early) > 30
    pickle = Path(__file__).parents[1] / "fuse" / "fused_0_1_0.pt"
    assert run_python("-c", WITHOUT_EACH, str(pickle), *early, *late[::9], CUDA_VISIBLE_DEVICES="").stdout == ""


def test_they_are_gathered_in_one_module():
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if path.name != "_torch.py" else ():
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            found += [(path.name, name) for name in names if re.match(r"(torch|nn|fx|F|Tensor)(\.\w+)*\._[^_]", name)]
    assert found == []


def switches():
    names = (re.fullmatch(r"_get_(.*(cublas|cudnn|sdp).*|deterministic_algorithms)", each) for each in dir(torch._C))
    return [each[1] for each in names if each and hasattr(torch._C, f"_set_{each[1]}") and "order" not in each[1]]


@pytest.mark.gpu
@pytest.mark.parametrize("name", switches())
def test_a_recording_knows_of_every_switch_of_cublas_and_cudnn(name):
    value, put = getattr(torch._C, f"_get_{name}")(), getattr(torch._C, f"_set_{name}")
    values, before = value if isinstance(value, tuple) else (value,), section._settings()
    put(*[not each for each in values])
    try:
        assert section._settings() != before
    finally:
        put(*values)
