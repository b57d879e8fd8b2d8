import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import epifuse
from epifuse._activations import ACTIVATIONS
from epifuse._cli.lynxnet2 import LYNXNet2Block
from models import GatedMLP
from support import runs

pytestmark = pytest.mark.slow
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
X, LONGER = torch.randn(2, 40, 32), torch.randn(2, 57, 32)


class Direct(nn.Module):
    """Calls our functions itself."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(32, 64), nn.Conv1d(32, 32, 5, groups=32)

    def forward(self, x):
        x = epifuse.norm_conv1d(x, self.conv.weight, self.conv.bias, norm="rms")
        x = x + epifuse.timestep_embedding(x[..., 0], 32)
        gated = [epifuse.linear_glu(x, self.linear.weight, self.linear.bias, activation=name) for name in ACTIVATIONS]
        return epifuse.glu(epifuse.multi_linear(sum(gated), [self.linear.weight])[0], "silu", clamp=3.0)


@pytest.fixture(params=["fused", "direct"])
def model(request):
    if request.param == "direct":
        return Direct().eval()
    model = nn.Sequential(LYNXNet2Block(32), GatedMLP()).eval()
    assert epifuse.fuse(model, exact=False).fused
    return model


def assert_runs_longer(function, model):
    with runs("elementwise"):
        expected = model(LONGER)
    with runs(never=["elementwise"]):
        torch.testing.assert_close(function(LONGER), expected, rtol=1e-4, atol=1e-4)


@needs_torchscript
def test_trace_then_script(model):
    traced = torch.jit.script(nn.Sequential(torch.jit.trace(model, X)))
    assert "epifuse::" not in str(traced.inlined_graph)
    assert_runs_longer(traced, model)


@pytest.mark.parametrize("strict", [False, True])
def test_export(model, strict):
    shapes = [{1: torch.export.Dim("length", min=2)}]
    program = torch.export.export(model, (X,), dynamic_shapes=shapes, strict=strict)
    assert not [node for node in program.graph.nodes if "epifuse" in str(node.target)]
    assert set(program.state_dict) == set(model.state_dict())
    assert_runs_longer(program.module(), model)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(model, dynamo, tmp_path):
    path = tmp_path / "model.onnx"
    if dynamo:
        torch.onnx.export(
            model, (X,), path, input_names=["x"], dynamo=True, optimize=False, dynamic_shapes=[{1: "length"}]
        )
    else:
        options = {"opset_version": 17, "do_constant_folding": False, "dynamic_axes": {"x": {1: "length"}}}
        torch.onnx.export(model, (X,), path, input_names=["x"], dynamo=False, **options)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert set(model.state_dict()) <= {each.name for each in graph.initializer}
    session = onnxruntime.InferenceSession(path)
    assert_runs_longer(lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model)


@needs_torchscript
def test_script_says_to_unfuse():
    model = GatedMLP()
    epifuse.fuse(model)
    with pytest.raises(RuntimeError, match="unfuse"):
        torch.jit.script(model)
    epifuse.unfuse(model)
    torch.testing.assert_close(torch.jit.script(model)(X), model(X))
