"""Finds an epilogue: an activation, or a gate with its split and clamp."""

from typing import Any, NamedTuple

from torch import SymInt, fx

from epifuse._ops.form import Form, form_of
from epifuse._patterns.activations import Activated, match_activation
from epifuse._patterns.spelling import example_of, name_of, read, surely_equal


class Epilogue(NamedTuple):
    """`first` and `second` are as in `_ops.form`. For a pair, `form.gate_first` says which is left of the product."""

    form: Form
    first: fx.Node
    second: fx.Node | None
    dim: int
    nodes: list[fx.Node]
    exact: bool

    @property
    def detail(self) -> str:
        return describe(self.form)


def describe(form: Form) -> str:
    if not form.gated:
        return "plain" if form.is_identity else form.activation
    return f"{form.activation} gate" + ("" if form.value_activation == "identity" else f" on {form.value_activation}")


class _Half(NamedTuple):
    whole: fx.Node
    dim: int
    place: int
    nodes: list[fx.Node]


def _is_half_of(size: Any, whole: fx.Node, dim: int) -> bool:
    known, example = size.meta.get("example_value") if isinstance(size, fx.Node) else size, example_of(whole)
    return example is not None and isinstance(known, (int, SymInt)) and surely_equal(2 * known, example.shape[dim])


def _match_half(node: Any) -> _Half | None:
    item = read(node, "getitem")
    if not item:
        return None
    source, index = item["input"], item["other"]
    if isinstance(index, int):
        chunk, split = read(source, "chunk"), read(source, "split")
        if chunk and chunk["chunks"] == 2 and isinstance(chunk["dim"], int):
            part = example_of(node)
            is_even = part is not None and _is_half_of(part.shape[chunk["dim"]], chunk["input"], chunk["dim"])
            return _Half(chunk["input"], chunk["dim"], index % 2, [source, node]) if is_even else None
        if split and isinstance(split["dim"], int):
            sizes = split["split_size_or_sections"]
            sizes = sizes if isinstance(sizes, (list, tuple)) else [sizes, sizes]
            if len(sizes) == 2 and all(_is_half_of(size, split["input"], split["dim"]) for size in sizes):
                return _Half(split["input"], split["dim"], index % 2, [source, node])
        return None
    if not isinstance(index, tuple) or not index or not isinstance(index[-1], slice) or index[-1].step is not None:
        return None
    if index[:-1] != (Ellipsis,) and any(each != slice(None) for each in index[:-1]):
        return None
    dim, cut = -1 if index[0] is Ellipsis else len(index) - 1, index[-1]
    if cut.start in (None, 0) and cut.stop is not None and _is_half_of(cut.stop, source, dim):
        return _Half(source, dim, 0, [node])
    if cut.stop is None and cut.start is not None and _is_half_of(cut.start, source, dim):
        return _Half(source, dim, 1, [node])
    return None


def _size_readers(whole: fx.Node, halves: list[fx.Node]) -> list[fx.Node]:
    """The nodes that work out the halves' size from `whole`."""
    readers = [user for user in whole.users if name_of(user) in ("size", "getattr")]
    for reader in readers:
        readers += [user for user in reader.users if name_of(user) in ("getitem", "floordiv") and user not in halves]
    return readers


def _packed(value: Any, gate: Any, users: list[fx.Node]) -> tuple[_Half, list[fx.Node]] | None:
    """The gate's half, and the nodes of the split, if these are the halves of one tensor and used nowhere else."""
    halves = _match_half(value), _match_half(gate)
    if halves[0] is None or halves[1] is None or halves[0][:2] != halves[1][:2] or halves[0].place == halves[1].place:
        return None
    nodes = halves[0].nodes + halves[1].nodes
    readers = _size_readers(halves[0].whole, nodes)
    if any(user not in nodes + users for node in nodes for user in node.users):
        return None
    unshared = all(user in nodes + readers for reader in readers for user in reader.users)
    return halves[1], nodes + readers if unshared else nodes


def _side(node: Any, product: fx.Node) -> Activated:
    """One operand of a product, with its activation if nothing else needs that."""
    found = match_activation(node)
    return found if found and list(node.users) == [product] else Activated("identity", True, node, [])


def _match_gate(node: fx.Node) -> Epilogue | None:
    clamp, limit, nodes = read(node, "clamp"), None, [node]
    if clamp:
        limit, node = clamp["max"], clamp["input"]
        if not isinstance(limit, (int, float)) or limit <= 0 or clamp["min"] != -limit or len(node.users) > 1:
            return None
        nodes.append(node)
    product = read(node, "mul")
    if not product or not all(isinstance(operand, fx.Node) for operand in product.values()) or match_activation(node):
        return None
    left, right = _side(product["input"], node), _side(product["other"], node)
    cheapness = {"identity": 2, "softsign": 1}
    gate_is_left = cheapness.get(left.name, 0) < cheapness.get(right.name, 0)
    value, gate = (right, left) if gate_is_left else (left, right)
    nodes += value.nodes + gate.nodes
    exact, packed = value.exact and gate.exact, _packed(value.input, gate.input, nodes)

    if packed is None:
        form = form_of(gate.name, True, gate_is_left, value.name, limit)
        return None if gate.name == "identity" else Epilogue(form, value.input, gate.input, -1, nodes, exact)
    half, split = packed
    if gate.name != "identity":
        return Epilogue(
            form_of(gate.name, True, half.place == 0, value.name, limit),
            half.whole,
            None,
            half.dim,
            nodes + split,
            exact,
        )
    both = match_activation(half.whole)  # applied before the split
    if both is None:
        return None
    form = form_of(both.name, True, False, both.name, limit)
    return Epilogue(form, both.input, None, half.dim, nodes + split + both.nodes, both.exact)


def match_epilogue(node: fx.Node) -> Epilogue | None:
    """The epilogue whose last operator is `node`."""
    glu = read(node, "glu")
    if glu and isinstance(glu["dim"], int):
        return Epilogue(form_of("sigmoid", True), glu["input"], None, glu["dim"], [node], False)
    gate = _match_gate(node)
    if gate:
        return gate
    found = match_activation(node)
    return None if found is None else Epilogue(form_of(found.name), found.input, None, -1, found.nodes, found.exact)
