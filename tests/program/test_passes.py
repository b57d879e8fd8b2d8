"""What crosses between Python and the passes."""

import math

import pytest
import torch
import torch.nn.functional as F

from epifuse._patterns import rewrite
from epifuse._patterns.matching import Backend
from epifuse._patterns.passes import run_pass


def graph_of(function, *inputs):
    graphs = []
    torch.compile(function, backend=lambda module, _: graphs.append(module.graph) or module, fullgraph=True)(*inputs)
    return graphs[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_error_in_an_answer_comes_out_as_it_is(error):
    def fail(*_):
        raise error

    graph = graph_of(lambda x: x.float() + 1, torch.ones(2))
    with pytest.raises(error):
        run_pass("remove_idle_casts", graph, False, answers={"erase": fail})


@pytest.mark.parametrize("eps", [1e-5, 0.1 + 0.2, 5e-324, 1.0, 1, math.inf, -0.0, 2**70, 'a "b" \\', "é\n", None])
def test_an_argument_comes_back_as_it_went(eps):
    def block(x, weight):
        y = F.conv1d(F.layer_norm(x, [4]).transpose(1, 2), weight, padding=1, groups=4)
        return F.linear(y.transpose(1, 2), x[0])

    graph = graph_of(block, torch.ones(2, 3, 4), torch.ones(4, 1, 3))
    next(node for node in graph.nodes if node.target is F.layer_norm).update_kwarg("eps", eps)
    assert [each.kind for each in rewrite(graph, False, Backend.NONE).rewrites] == ["norm_conv1d"]
    (call,) = (node for node in graph.nodes if node.name == "normed_convolution")
    assert repr(call.args[6]) == repr(eps)
    graph.lint()
