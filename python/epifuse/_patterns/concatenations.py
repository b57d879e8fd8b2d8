"""A compiler folds an activation into a concatenation's copy. We gain on it only by leaving out that copy."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from epifuse._ops.mlp import run_mlp, run_mlp_between
from epifuse._patterns.editor import Editor
from epifuse._patterns.spelling import example_of, name_of, read, surely


def _place_of_mlp(parts: Sequence[fx.Node], whole: Any) -> int | None:
    """The part that an MLP with a last epilogue makes, if that is at least half of the whole."""
    examples: list[Any] = [example_of(part) for part in parts]
    if any(each is None or each.dtype != whole.dtype or each.dim() != whole.dim() for each in examples):
        return None
    for place, (part, example) in enumerate(zip(parts, examples, strict=True)):
        forms: Any = part.args[1] if part.target is run_mlp else None
        is_most = surely(2 * example.shape[-1] >= whole.shape[-1])
        if forms and not forms[-1].is_identity and is_most and parts.count(part) == 1:
            return place
    return None


def write_into_concatenations(editor: Editor) -> None:
    """In inference, and only where linear layers read the whole, since a compiler must then make it in memory."""
    for node in list(editor.graph.nodes):
        call, whole = read(node, "cat"), example_of(node)
        if call is None or whole is None or whole.requires_grad or call["dim"] not in (-1, whole.dim() - 1):
            continue
        if not all(name_of(user) == "linear" or user.target is run_mlp for user in node.users):
            continue
        parts = call["tensors"]
        place = _place_of_mlp(parts, whole) if isinstance(parts, (tuple, list)) else None
        if place is None or parts[place] not in editor.rewrites:
            continue
        mlp = parts[place]
        found = editor.rewrites[mlp]
        if editor.allows(found.kind, found.detail, [mlp, node], True):
            arguments = (parts[:place], parts[place + 1 :], *mlp.args)
            editor.replace(found.kind, found.detail, [mlp, node], True, run_mlp_between, arguments)
