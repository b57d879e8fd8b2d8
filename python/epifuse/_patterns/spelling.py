"""Reads a node whichever way its operator was spelt, and knows which nodes nothing may be moved across."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._torch import C_LIBRARIES, OpOverload, OpOverloadPacket, address_of, schema_of, tree_leaves

_NEEDED = object()
_UNARY = {"input": _NEEDED}
_BINARY = {"input": _NEEDED, "other": _NEEDED}
_CONV = {"input": _NEEDED, "weight": _NEEDED, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}

# Each operator's parameters, with their defaults. A call that gives any other is not read.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "add": _BINARY,
    "sub": _BINARY,
    "mul": _BINARY,
    "div": _BINARY,
    "floordiv": _BINARY,
    "pow": _BINARY,
    "logaddexp": _BINARY,
    "getitem": _BINARY,
    "getattr": _BINARY,
    "gelu": {"input": _NEEDED, "approximate": "none"},
    "glu": {"input": _NEEDED, "dim": -1},
    "clamp": {"input": _NEEDED, "min": None, "max": None},
    "size": {"input": _NEEDED, "dim": None},
    "cat": {"tensors": _NEEDED, "dim": 0},
    "chunk": {"input": _NEEDED, "chunks": _NEEDED, "dim": 0},
    "split": {"input": _NEEDED, "split_size_or_sections": _NEEDED, "dim": 0},
    "unsqueeze": {"input": _NEEDED, "dim": _NEEDED},
    "transpose": {"input": _NEEDED, "dim0": _NEEDED, "dim1": _NEEDED},
    "dropout": {"input": _NEEDED, "p": 0.5, "training": True, "inplace": False},
    "linear": {"input": _NEEDED, "weight": _NEEDED, "bias": None},
    "layer_norm": {"input": _NEEDED, "normalized_shape": _NEEDED, "weight": None, "bias": None, "eps": 1e-5},
    "rms_norm": {"input": _NEEDED, "normalized_shape": _NEEDED, "weight": None, "eps": None},
    "scaled_dot_product_attention": {
        **dict.fromkeys(("query", "key", "value"), _NEEDED),
        **{"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False},
    },
    "cross_entropy": {
        **{"input": _NEEDED, "target": _NEEDED, "weight": None, "size_average": None, "ignore_index": -100},
        **{"reduce": None, "reduction": "mean", "label_smoothing": 0.0},
    },
    "batch_norm": {
        **dict.fromkeys(("input", "running_mean", "running_var"), _NEEDED),
        **{"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5},
    },
    "embedding": {
        **{"input": _NEEDED, "weight": _NEEDED, "padding_idx": None, "max_norm": None, "norm_type": 2.0},
        **{"scale_grad_by_freq": False, "sparse": False},
    },
    **{name: dict.fromkeys(("input", "dim", "index"), _NEEDED) for name in ("gather", "index_select")},
    "addmm": dict.fromkeys(("input", "mat1", "mat2"), _NEEDED),
    "bmm": {"input": _NEEDED, "mat2": _NEEDED},
    "conv1d": _CONV,
    "conv2d": _CONV,
    "conv3d": _CONV,
}
_SYNONYMS = {
    "truediv": "div",
    "multiply": "mul",
    "arctan": "atan",
    "clip": "clamp",
    "expit": "sigmoid",
    "concat": "cat",
    "concatenate": "cat",
    "special_expit": "sigmoid",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "_grouped_mm": "grouped_mm",  # with an underscore, a name counts as one that may do anything
    **{spelt: name for name in ("and", "or") for spelt in (f"{name}_", f"__{name}__", f"bitwise_{name}")},
    "_scaled_mm": "scaled_mm",
    **{f"__{name}__": name for name in ("lt", "le", "gt", "ge", "eq", "ne", "add", "sub", "mul", "neg", "invert")},
}
_PROPERTIES = {torch.ops.aten.mT: "mT", torch.ops.aten.numpy_T: "t"}  # as later releases record them
_MAKE_NEW_TENSORS = ("linear", "conv1d", "conv2d", "conv3d", "add")
_LIBRARIES = ("torch", "torch.functional", "torch.nn.functional", *C_LIBRARIES, "_operator", "builtins", "math")
_WITH_EFFECTS = {
    "embedding_bag",
    "instance_norm",
    "backward",
    "register_hook",
    "retain_grad",
    "wait_stream",
    "wait_event",
}
_RESHAPING_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_"),
}
EDITING_OPERATORS = {"setitem", "delitem", "setattr", *(f"i{name}" for name in dir(operator))} - {"is_", "is_not"}


def name_of(node: object) -> str | None:
    """The name of a call of one of PyTorch's or Python's own functions."""
    if not isinstance(node, fx.Node):
        return None
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and getattr(node.target, "__module__", None) in _LIBRARIES:
        name = getattr(node.target, "__name__", "")
    else:
        return _PROPERTIES.get(node.target) if isinstance(node.target, OpOverloadPacket) else None
    return _SYNONYMS.get(name, name)


def applies_function(node: fx.Node) -> bool:
    """Whether it calls a model's own `autograd.Function`, whole."""
    return getattr(node.target, "__name__", "") == "trampoline_autograd_apply"


def has_inplace_flag(node: fx.Node) -> bool:
    if inspect.isfunction(node.target) and "inplace" in node.target.__code__.co_varnames:
        return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))
    return False


def _edits_unseen(node: fx.Node) -> bool:
    """Whether an in-place call works on a new tensor that nothing else reads, so that it may as well copy."""
    edited = node.args[0] if node.args else None
    return isinstance(edited, fx.Node) and len(edited.users) == 1 and name_of(edited) in _MAKE_NEW_TENSORS


def read(node: object, name: str) -> dict[str, Any] | None:
    """The arguments by name, if `node` is a call of this operator."""
    if name_of(node) != name or not isinstance(node, fx.Node):
        return None
    if has_inplace_flag(node) and not _edits_unseen(node):
        return None
    parameters = _PARAMETERS.get(name, {**_UNARY, "inplace": False})
    given = {**dict(zip(parameters, node.args, strict=False)), **node.kwargs}
    arguments = {**parameters, **given}
    if len(node.args) > len(parameters) or len(arguments) > len(parameters):
        return None
    arguments.pop("inplace", None)
    return None if any(value is _NEEDED for value in arguments.values()) else arguments


def argument_of(node: fx.Node, place: int, name: str) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name)


def changes_metadata(graph: fx.Graph) -> bool:
    """If so, a node's example may show a shape that it takes only later."""
    return any(name_of(node) in _RESHAPING_IN_PLACE for node in graph.nodes)


def function_of(graph: fx.Graph, root: object = None) -> Callable[..., Any]:
    """The graph as a plain function, with none of a GraphModule's cost for each call."""
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<epifuse graph>", "exec"), namespace)
    return functools.partial(namespace["forward"], root)


def is_barrier(node: fx.Node) -> bool:
    """Whether it may edit a tensor, or change the grad mode, autocast or stream. What is not known counts."""
    if node.op in ("placeholder", "get_attr", "output") or node.meta.get("epifuse_pure"):
        return False
    if isinstance(node.target, OpOverload):
        return schema_of(node.target).is_mutable or not schema_of(node.target).returns
    name = name_of(node)
    if not name or name.startswith("_") or name.endswith("_") or name in EDITING_OPERATORS or "out" in node.kwargs:
        return True
    if name in _WITH_EFFECTS or (name == "batch_norm" and argument_of(node, 5, "training")):
        return True
    if name == "embedding" and argument_of(node, 3, "max_norm") is not None:
        return True
    return has_inplace_flag(node) and not _edits_unseen(node)


def example_of(node: object) -> Tensor | None:
    """Dynamo's fake tensor, with the value's shape, dtype and device."""
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return example if isinstance(example, Tensor) else None


def memory_of(value: object) -> int | None:
    """Equal for a node, its example and their views."""
    example = value if isinstance(value, Tensor) else example_of(value)
    return None if example is None or example.layout != torch.strided else address_of(example.untyped_storage())


def memories_in(nodes: Iterable[fx.Node]) -> Iterator[int]:
    examples = tree_leaves([node.meta.get("example_value") for node in nodes])
    return (memory for memory in map(memory_of, examples) if memory is not None)


def shares_memory(node: object, other: object) -> bool:
    return memory_of(other) is not None and memory_of(node) == memory_of(other)


def surely_equal(a: Any, b: Any) -> bool:
    """For sizes or sequences of them. It adds no guard on a symbolic size."""
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(surely_equal, a, b))
    return surely(a == b)


def surely(holds: Any) -> bool:
    return holds if isinstance(holds, bool) else torch.fx.experimental.symbolic_shapes.statically_known_true(holds)
