"""Rewrites each epilogue together with what comes before it, joins layers into MLPs, and merges linears."""

import collections
from typing import Any, NamedTuple

from torch import fx

from epifuse._ops.form import form_of
from epifuse._ops.mlp import run_mlp
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.proofs import has_eagers_bits
from epifuse._ops.routing import FLOATS
from epifuse._patterns import runtime
from epifuse._patterns.editor import Backend, Editor, Finding
from epifuse._patterns.epilogues import Epilogue, describe, match_epilogue
from epifuse._patterns.history import ends_of, needs_gradient
from epifuse._patterns.spelling import example_of, name_of, read, surely, surely_equal
from epifuse._torch import is_erased

_SAVES_A_COPY = "eager saves a copy of its input, which may be edited later"


class _Linear(NamedTuple):
    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None


def match_linear(node: Any) -> _Linear | None:
    """One with a matrix and a vector, which is not all that F.linear takes."""
    call = read(node, "linear")
    weight, bias = (example_of(call[name]) for name in ("weight", "bias")) if call else (None, None)
    if call is None or weight is None or weight.dim() != 2 or node.meta["example_value"].dtype not in FLOATS:
        return None
    fits = call["bias"] is None or (bias is not None and surely_equal(bias.shape, weight.shape[:1]))
    return _Linear(**call) if fits else None


def _is_transposed_matrix(x: Any) -> bool:
    """cuBLAS takes one as it lies, which our GEMM cannot."""
    return x is not None and x.dim() > 1 and surely(x.stride(-1) != 1) and all(surely(n == 1) for n in x.shape[:-2])


def _would_save_too_much(editor: Editor, node: fx.Node, linear: _Linear, last: fx.Node) -> bool:
    """We would keep the input itself, unless its weight is frozen or autocast copies it."""
    x, y = linear.input.meta["example_value"], node.meta["example_value"]
    return (
        needs_gradient(linear.weight) and x.dtype == y.dtype and bool(editor.endangered([linear.input], [node, last]))
    )


def _with_linear(editor: Editor, found: Epilogue) -> bool:
    first, second, example = match_linear(found.first), match_linear(found.second), example_of(found.first)
    if first is None or not (found.dim == -1 or (example is not None and found.dim == example.dim() - 1)):
        return False
    if editor.backend is Backend.INFERENCE and _is_transposed_matrix(example_of(first.input)):
        return False
    nodes, parameters = [*found.nodes, found.first], [first.weight, None, first.bias, None]
    if found.second is not None:
        if second is None or second.input is not first.input or found.second is found.first:
            return False
        if not surely_equal(*(each.weight.meta["example_value"].shape for each in (first, second))):
            return False
        nodes, parameters = [*nodes, found.second], [first.weight, second.weight, first.bias, second.bias]
    kind = "linear_glu" if found.form.gated else "linear"
    pairs = (found.first, first), (found.second, second)
    if any(node and linear and _would_save_too_much(editor, node, linear, max(nodes)) for node, linear in pairs):
        editor.miss(kind, found.detail, nodes, _SAVES_A_COPY)
        return False
    if not editor.allows(kind, found.detail, nodes, found.exact):
        return False
    editor.replace(kind, found.detail, nodes, found.exact, run_mlp, (first.input, (found.form,), *parameters))
    return True


def _with_bias(editor: Editor, found: Epilogue) -> bool:
    """A convolution's bias, or one that is added."""
    name, nodes = str(name_of(found.first)), [*found.nodes, found.first]
    call, kind = read(found.first, name), "glu" if found.form.gated else "activate"
    if call is None or found.second is not None or editor.obstacle(nodes) or (editor.exact and not found.exact):
        return False
    if name.startswith("conv") and call["bias"] is not None and editor.backend is not Backend.INDUCTOR:
        arguments = (found.dim, found.form, editor.exact, *call.values())
        editor.replace(
            kind,
            f"convolution's bias + {found.detail}",
            nodes,
            found.exact and editor.exact,
            runtime.convolved,
            arguments,
            saved=[call["bias"]],
        )
        return True
    if name != "add" or not all(isinstance(operand, fx.Node) for operand in call.values()):
        return False
    for x, bias in (call["input"], call["other"]), (call["other"], call["input"]):
        is_bias = runtime.bias_axis(example_of(x), example_of(bias), found.dim, found.form) is not None
        if is_bias and editor.allows(kind, f"bias + {found.detail}", nodes, found.exact):
            arguments = (x, bias, found.dim, found.form)
            editor.replace(
                kind, f"bias + {found.detail}", nodes, found.exact, runtime.biased, arguments, saved=[x, bias]
            )
            return True
    return False


def _alone(editor: Editor, found: Epilogue) -> None:
    kind = "glu" if found.form.gated else "activate"
    if not found.form.gated and len(found.nodes) == 1 and found.form.activation != "softsign":
        return  # eager runs one kernel too
    if found.second is None:
        function: Any = runtime.biased
        arguments: tuple[Any, ...] = (found.first, None, found.dim, found.form)
    else:
        function, arguments = runtime.paired, (found.first, found.second, found.form)
        if not runtime.are_alike(example_of(found.first), example_of(found.second)):
            reason = "the value and the gate differ in shape, layout or dtype"
            return editor.miss(kind, found.detail, found.nodes, reason)
    if editor.allows(kind, found.detail, found.nodes, found.exact):
        editor.replace(kind, found.detail, found.nodes, found.exact, function, arguments, saved=arguments[:2])


def _is_sum(node: Any) -> bool:
    """Such as a layer's result and its adapter's. A generated kernel takes that and the epilogue together."""
    return name_of(node) == "add" or (name_of(node) == "to" and _is_sum(node.args[0]))


def rewrite_epilogues(editor: Editor) -> None:
    # Last first, so that a gate is found before the activation inside it.
    for node in reversed(list(editor.graph.nodes)):
        found = None if is_erased(node) else match_epilogue(node)
        example = example_of(node)
        if not found or example is None or example.dtype not in FLOATS:
            continue
        activations = found.form.activation, found.form.value_activation
        if not all(
            has_eagers_bits(each, example.dtype, example.device.index if example.is_cuda else -1)
            for each in activations
        ):
            found = found._replace(exact=False)  # a generated kernel has PyTorch's own math library
        is_done = _with_linear(editor, found) or editor.backend is Backend.INFERENCE or _with_bias(editor, found)
        if not (is_done or (editor.backend is Backend.TRAINING and _is_sum(found.first))):
            _alone(editor, found)
        if is_erased(node):
            editor.epilogues.append((found.form, example))


def join_layers(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        linear = match_linear(node)
        if linear:
            later: tuple[Any, ...] = (linear.input, (form_of("identity"),), linear.weight, None, linear.bias, None)
        elif node.target is run_mlp:
            later = node.args
        else:
            continue
        earlier: Any = later[0]
        # After a plain layer there is no derivative for the next product to take on.
        if earlier.target is not run_mlp or earlier.args[1][-1].is_identity or earlier in later[2:]:
            continue
        forms = (*earlier.args[1], *later[1])
        detail = ", ".join(map(describe, forms))
        if editor.allows("mlp", detail, [earlier, node], True):
            editor.replace(
                "mlp", detail, [earlier, node], True, run_mlp, (earlier.args[0], forms, *earlier.args[2:], *later[2:])
            )


def merge_linears(editor: Editor) -> None:
    by_input: dict[fx.Node, list[list[fx.Node]]] = collections.defaultdict(list)
    for node in editor.graph.nodes:
        linear = match_linear(node)
        if linear is None:
            continue
        groups = by_input[linear.input]
        reason = _why_apart(editor, groups[-1], node, linear) if groups else None
        is_alone = not node.users or _would_save_too_much(editor, node, linear, node)
        if is_alone:
            reason = _SAVES_A_COPY if node.users else "its result is unused"
        if reason and groups:
            editor.miss("multi_linear", "", [node], reason)
        if groups and not reason:
            groups[-1].append(node)
        elif not is_alone:
            groups.append([node])
    for group in (group for groups in by_input.values() for group in groups if len(group) > 1):
        _merge(editor, group)


def _why_apart(editor: Editor, group: list[fx.Node], node: fx.Node, linear: _Linear) -> str | None:
    if any(each is not None and not each < group[0] for each in linear[1:]):
        return "its weight or bias is made after the first linear on that input"
    others = filter(needs_gradient, group if editor.backend is not Backend.INDUCTOR else ())  # its graph is one node
    if needs_gradient(node) and any(ends_of(each) != ends_of(node) for each in others):
        return "a backward pass may come to one of them and not the other"
    return editor.barrier_between(group[-1], node)


def _merge(editor: Editor, group: list[fx.Node]) -> None:
    inputs, weights, biases = zip(*(match_linear(node) or () for node in group), strict=True)
    with editor.graph.inserting_before(group[0]):
        merged = editor.call(multi_linear, (inputs[0], list(weights), list(biases)), group[0])
        results = [editor.item(merged, index, node) for index, node in enumerate(group)]
    merged.meta["example_value"] = tuple(example_of(node) for node in group)
    editor.rewrites[merged] = Finding("multi_linear", f"{len(group)} layers", group[0].name)
    for node, result in zip(group, results, strict=True):
        node.replace_all_uses_with(result)
        editor.erase(node)
