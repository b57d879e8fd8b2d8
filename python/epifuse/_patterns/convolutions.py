"""Rewrites of what sequence models do between their linear layers. Only that of a convolution alone is exact."""

import operator
from typing import Any

import torch
from torch import fx

from epifuse._ops.convolution import depthwise
from epifuse._ops.layout import with_planar_gradient
from epifuse._ops.mlp import run_mlp
from epifuse._ops.norm_conv1d import MAX_TAPS
from epifuse._ops.routing import FLOATS
from epifuse._patterns import runtime
from epifuse._patterns.editor import Backend, Editor
from epifuse._patterns.history import ends_of, needs_gradient
from epifuse._patterns.spelling import example_of, name_of, read, surely_equal
from epifuse._torch import exit_autocast, is_erased


def _transposed(node: Any) -> fx.Node | None:
    """The input of a call that swaps the last two of three axes."""
    call, example = read(node, "transpose"), example_of(node)
    if example is None or example.dim() != 3:
        return None
    if call and {call["dim0"], call["dim1"]} in ({1, 2}, {-1, -2}, {1, -1}, {-2, 2}):
        return call["input"]
    if name_of(node) == "permute" and not node.kwargs:
        order = node.args[1] if len(node.args) == 2 else node.args[1:]
        return node.args[0] if tuple(order) == (0, 2, 1) else None
    return None


def _single(option: Any) -> Any:
    return option[0] if isinstance(option, (tuple, list)) else option


def _is_depthwise(call: dict[str, Any]) -> bool:
    weight = example_of(call["weight"])
    if weight is None or not surely_equal(weight.shape[:2], (call["groups"], 1)):
        return False
    taps = weight.shape[2]
    is_padded = isinstance(taps, int) and taps % 2 == 1 and _single(call["padding"]) in (taps // 2, "same")
    return is_padded and taps <= MAX_TAPS and _single(call["stride"]) == 1 and _single(call["dilation"]) == 1


def _match_norm(node: fx.Node) -> tuple[Any, ...] | None:
    """The input, weight, bias, kind and eps of a norm over the last axis."""
    layer, rms = read(node, "layer_norm"), read(node, "rms_norm")
    call = layer or rms
    if call is None:
        return None
    if not isinstance(call["normalized_shape"], (tuple, list)) or len(call["normalized_shape"]) != 1:
        return None
    return call["input"], call["weight"], call.get("bias"), "layer" if layer else "rms", call["eps"]


def _hides_layout(node: fx.Node) -> bool:
    """Whether what reads it gives the same layout whether it is transposed or not."""
    return all(name_of(user) in ("linear", "layer_norm") for user in node.users)


def _is_normed(node: Any) -> bool:
    """A norm's backward gives the same layout whichever it gets."""
    if name_of(node) in ("layer_norm", "rms_norm"):
        return True
    return name_of(node) in ("transpose", "permute", "to", "type_as") and _is_normed(node.args[0])


def _with_eagers_gradient(editor: Editor, x: fx.Node, before: fx.Node, is_transposed: bool = False) -> fx.Node:
    """Our convolutions give x's gradient with its channels last, and eager's with time last."""
    if not needs_gradient(x) or _is_normed(x) or editor.backend is Backend.INDUCTOR:
        return x
    with editor.graph.inserting_before(before):
        return editor.call(with_planar_gradient, (x, is_transposed), x)


def _unless_cast(x: fx.Node, result: fx.Node) -> list[fx.Node]:
    return [x] * (x.meta["example_value"].dtype == result.meta["example_value"].dtype)


def rewrite_convolutions(editor: Editor) -> None:
    _rewrite_depthwise(editor)
    if editor.backend is not Backend.INDUCTOR:
        _rewrite_depthwise_alone(editor)
        _rewrite_pointwise(editor)
    if editor.backend is Backend.NONE:
        _rewrite_norms(editor)


def _rewrite_depthwise_alone(editor: Editor) -> None:
    """With no gradient, only where the forward is ours too, which in float16 it is not."""
    for node in list(editor.graph.nodes):
        call, y = read(node, "conv1d"), example_of(node)
        if call is None or y is None or not (y.is_cuda and y.dim() == 3 and y.dtype in FLOATS and _is_depthwise(call)):
            continue
        if y.requires_grad or y.dtype != torch.float16:
            x, weight = _with_eagers_gradient(editor, call["input"], node), call["weight"]
            detail, saved = f"{weight.meta['example_value'].shape[2]} taps", [*_unless_cast(x, node), weight]
            editor.replace("depthwise", detail, [node], True, depthwise, (x, weight, call["bias"]), saved=saved)


def _rewrite_pointwise(editor: Editor) -> None:
    """A convolution of one tap, transposed and added to something, is a linear layer."""
    for node in list(editor.graph.nodes):
        convolution = _transposed(node)
        call = read(convolution, "conv1d")
        weight = example_of(call["weight"]) if call else None
        if convolution is None or call is None or weight is None or weight.shape[2] != 1:
            continue
        is_plain = [_single(call[option]) for option in ("stride", "padding", "groups")] == [1, 0, 1]
        # A sum takes its first operand's layout.
        sums = [read(user, "add") for user in node.users]
        if (
            is_plain
            and all(each and each["input"] is not node for each in sums)
            and editor.allows("linear", "1-tap convolution", [convolution, node], False)
        ):
            editor.replace(
                "linear",
                "1-tap convolution",
                [convolution, node],
                False,
                runtime.pointwise,
                (_with_eagers_gradient(editor, call["input"], node), call["weight"], call["bias"]),
            )


def _rewrite_norms(editor: Editor) -> None:
    """Under autocast a layer norm gives float32, which a linear layer casts back: three passes where one will do."""
    for node in list(editor.graph.nodes):
        norm = _match_norm(node) if name_of(node) == "layer_norm" else None
        example: Any = example_of(node)
        linears = [read(user, "linear") for user in node.users] if norm and example.is_cuda else []
        if (
            norm
            and linears
            and all(each and each["input"] is node for each in linears)
            and all(user.meta["example_value"].dtype != example.dtype for user in node.users)
            and editor.allows("norm_conv1d", "layer norm alone", [node], False)
        ):
            arguments = (*norm[:3], norm[4])
            function = runtime.normed_for_linear
            editor.replace("norm_conv1d", "layer norm alone", [node], False, function, arguments, saved=norm[:3])


def _leads_only_to(norm: fx.Node, reader: fx.Node, editor: Editor) -> bool:
    """The norm may end a region without autocast, since ours works in float32 either way."""
    last = norm.next if norm.next.target is exit_autocast else norm
    return list(norm.users) == [reader] and not editor.barrier_between(last, reader)


def _rewrite_depthwise(editor: Editor) -> None:
    """One between two transposes, with the norm before it and the residual round it."""
    for node in list(editor.graph.nodes):
        convolution = None if is_erased(node) else _transposed(node)
        call = read(convolution, "conv1d")
        source = _transposed(call["input"]) if call else None
        if convolution is None or call is None or source is None or not _is_depthwise(call):
            continue
        nodes = [call["input"], convolution, node]
        if not _hides_layout(node):
            editor.miss("norm_conv1d", "", nodes, "its result would have other strides, and no linear layer follows")
            continue
        norm = _match_norm(source)
        takes_norm = norm is not None and _leads_only_to(source, call["input"], editor)
        if norm is None or not takes_norm:
            norm = (source, None, None, None, 0.0)
        detail = f"{norm[3] or 'no'} norm"
        if not editor.allows("norm_conv1d", detail, nodes, False):
            continue
        nodes += [source] * takes_norm
        x = norm[0] if takes_norm else _with_eagers_gradient(editor, source, node, is_transposed=True)
        sums = [
            user for user in x.users if user > node and read(user, "add") and not editor.barrier_between(node, user)
        ]
        may_pass_on = sums and ends_of(sums[0]) == ends_of(node) and editor.backend in (Backend.NONE, Backend.TRAINING)
        residual = sums[0] if may_pass_on else None
        arguments = (x, call["weight"], call["bias"], *norm[1:], residual is not None)
        function = runtime.normed_convolution
        new = editor.replace("norm_conv1d", detail, nodes, False, function, arguments, item=0, saved=arguments[:5])
        if residual is not None:
            with editor.graph.inserting_after(new):
                residual.replace_input_with(x, editor.item(new, 1, x))


def save_no_convolutions(editor: Editor) -> None:
    """An MLP that trains on a normed convolution's result makes it again in backward."""
    for node in editor.graph.find_nodes(op="call_function", target=run_mlp):
        y: Any = node.args[0]
        source: Any = y.args[0] if y.target is operator.getitem and y.args[1] == 0 else None
        is_convolved = getattr(source, "target", None) is runtime.normed_convolution and len(y.users) == 1
        if is_convolved and getattr(example_of(y), "requires_grad", False) and not editor.barrier_between(source, node):
            with editor.graph.inserting_before(node):
                new = editor.call(runtime.mlp_after_convolution, (source.args, *node.args), node)
            editor.rewrites = {new if each is node else each: found for each, found in editor.rewrites.items()}
            node.replace_all_uses_with(new)
            editor.graph.erase_node(node)
