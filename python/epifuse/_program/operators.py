"""How each of PyTorch's operators is written in a program's few. A rule takes the builder and the call's arguments."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.spelling import name_of, surely, surely_equal
from epifuse._program.builder import COMPUTED, Builder, need
from epifuse._program.symbols import value_of

Rule = Callable[..., int]
RULES: dict[Any, Rule] = {}
SPLITS = ("chunk", "split", "split_with_sizes", "unbind")
VIEWS: set[Any] = {*SPLITS}  # whose result may share its input's memory
FRESH: set[Any] = set()


def _rule(*names: Any, kind: set[Any] = FRESH) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        kind.update(names)
        return rule

    return register


_view = functools.partial(_rule, kind=VIEWS)


def translate(b: Builder, node: fx.Node) -> int:
    """Raises Untranslatable, or TypeError for an argument that the rule does not know."""
    name, args = name_of(node) or node.target, node.args
    need(name in RULES and b.suits(b.result) and (name in VIEWS or b.result.dtype in (*COMPUTED, torch.bool)))
    if name == "where" and node.op == "call_method":
        args = (*args[1::-1], *args[2:])
    if name == "div" and not isinstance(args[0], fx.Node):  # Python's operator takes a reciprocal first
        need(node.target is operator.truediv)
        return b.add("mul", [b.add("reciprocal", [b.tensor(args[1])]), b.constant(args[0])])
    return RULES[name](b, *args, **node.kwargs)


def _axis(dim: Any, rank: int) -> int:
    need(isinstance(dim, int) and rank > 0)
    return dim % rank


def _rank(x: fx.Node) -> int:
    return value_of(x).dim()


# Views


@_view("view", "reshape", "view_as", "reshape_as", "unflatten")
def _reshape(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    need(value_of(input).dtype == b.result.dtype)
    return b.add("reshape", [b.tensor(input)], b.result.shape)


@_view("flatten")
def _flatten(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    return b.tensor(input) if _rank(input) == b.result.dim() else _reshape(b, input)


@_view("expand", "expand_as", "broadcast_to")
def _expand(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    return b.add("expand", [b.tensor(input)], b.result.shape)


@_view("permute")
def _permute(b: Builder, input: fx.Node, *order: Any, dims: Any = None) -> int:
    axes = dims or (order[0] if isinstance(order[0], (tuple, list)) else order)
    return b.add("permute", [b.tensor(input)], [_axis(each, _rank(input)) for each in axes])


@_view("transpose", "swapaxes")
def _transpose(b: Builder, input: fx.Node, dim0: Any, dim1: Any) -> int:
    first, second = _axis(dim0, _rank(input)), _axis(dim1, _rank(input))
    return _permute(b, input, [{first: second, second: first}.get(axis, axis) for axis in range(_rank(input))])


@_view("getattr", "t")
def _transposed(b: Builder, input: fx.Node, name: str = "T") -> int:
    need(_rank(input) >= 2 if name == "mT" else name == "T" and _rank(input) == 2)
    return _transpose(b, input, -1, -2)


@_view("unsqueeze")
def _unsqueeze(b: Builder, input: fx.Node, dim: Any) -> int:
    return b.add("unsqueeze", [b.tensor(input)], [_axis(dim, b.result.dim())])


@_view("select")
def _select(b: Builder, input: fx.Node, dim: Any, index: Any) -> int:
    return b.add("select", [b.tensor(input)], [_axis(dim, _rank(input)), index])


@_view("narrow")
def _narrow(b: Builder, input: fx.Node, dim: Any, start: Any, length: Any) -> int:
    need(surely(value_of(start) >= 0))
    return b.add("slice", [b.tensor(input)], [_axis(dim, _rank(input)), start, value_of(start) + value_of(length), 1])


@_view("squeeze")
def _squeeze(b: Builder, input: fx.Node, dim: Any) -> int:
    need(_rank(input) == b.result.dim() + 1)
    return _select(b, input, dim, 0)


def _bounds(cut: slice) -> list[Any]:
    return [
        default if given is None else given
        for given, default in ((cut.start, 0), (cut.stop, sys.maxsize), (cut.step, 1))
    ]


def _spelt_out(index: Any, rank: int) -> list[Any]:
    """With an entry for every axis, and no Ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    need(all(each is None or each is ... or type(value_of(each)) in (slice, int, torch.SymInt) for each in entries))
    rest = [slice(None)] * (rank - sum(each is not None and each is not ... for each in entries))
    place = next((place for place, each in enumerate(entries) if each is ...), len(entries))
    return entries[:place] + rest + entries[place + 1 :]


def _part(b: Builder, parts: fx.Node, index: int) -> int:
    whole, name = parts.args[0], name_of(parts)
    need(name in SPLITS)
    dim = parts.kwargs.get("dim", (*parts.args, 0)[min(1 if name == "unbind" else 2, len(parts.args))])
    if name == "unbind":
        return _select(b, whole, dim, index)
    axis = _axis(dim, b.result.dim())
    start = sum(each.shape[axis] for each in value_of(parts)[:index])
    return b.add("slice", [b.tensor(whole)], [axis, start, start + b.result.shape[axis], 1])


@_view("getitem")
def _getitem(b: Builder, input: fx.Node, index: Any) -> int:
    if isinstance(value_of(input), (tuple, list)):
        return _part(b, input, index)
    value, axis = b.tensor(input), 0
    for entry in _spelt_out(index, _rank(input)):
        if entry is None:
            value = b.add("unsqueeze", [value], [axis])
        elif not isinstance(entry, slice):
            value, axis = b.add("select", [value], [axis, entry]), axis - 1
        elif entry != slice(None):
            value = b.add("slice", [value], [axis, *_bounds(entry)])
        axis += 1
    return value


@_view("detach")
def _detach(b: Builder, input: fx.Node) -> int:
    need(not value_of(input).requires_grad)
    return b.add("permute", [b.tensor(input)], range(_rank(input)))


# Copies


@_view("contiguous")
def _contiguous(
    b: Builder, input: fx.Node, *, memory_format: Any = torch.contiguous_format, always: bool = False
) -> int:
    return b.add("contiguous", [b.tensor(input)], [memory_format != torch.contiguous_format, always])


@_rule("clone")
def _clone(b: Builder, input: fx.Node, *, memory_format: Any = torch.preserve_format) -> int:
    if memory_format == torch.preserve_format:
        return b.add("copy", [b.tensor(input)] * 2)
    return _contiguous(b, input, memory_format=memory_format, always=True)


@_view("to", "type", "type_as", "float", "half", "bfloat16", "double", "bool")
def _to(
    b: Builder, input: fx.Node, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False
) -> int:
    need(not any(isinstance(each, bool) for each in args))
    if value_of(input).dtype == b.result.dtype:
        return b.tensor(input)
    need(b.result.dtype in (*COMPUTED, torch.bool))
    return _clone(b, input)


def restrided(values: Tensor, like: Tensor) -> Tensor:
    """What `like.copy_(values)` would leave in it."""
    return torch.empty_like(like).copy_(values)


@_rule(restrided)
def _restrided(b: Builder, values: fx.Node, like: fx.Node) -> int:
    need(_rank(values) <= _rank(like))
    return b.add("copy", [b.tensor(values), b.tensor(like)])


def _filled(number: float) -> Rule:
    def rule(b: Builder, input: fx.Node, *, dtype: Any = None, device: Any = None) -> int:
        return b.add("copy", [b.constant(number), b.tensor(input)])

    return rule


_rule("empty_like", "zeros_like")(_filled(0))
_rule("ones_like")(_filled(1))


@_rule("tensor")
def _scalar(b: Builder, data: Any, *, dtype: Any = None, device: Any = None) -> int:
    return b.add("copy", [b.constant(data)] * 2)


_MOST_PARTS = 8  # a thread works every part out


@_rule("cat")
def _cat(b: Builder, tensors: Any, dim: Any = 0) -> int:
    need(isinstance(tensors, (tuple, list)) and len(tensors) <= _MOST_PARTS)
    parts = [each for each in tensors if not surely_equal(value_of(each).shape, (0,))]
    return b.add("cat", [b.tensor(each) for each in parts], [_axis(dim, b.result.dim()), len(parts) == len(tensors)])


@_rule("stack")
def _stack(b: Builder, tensors: Any, dim: Any = 0) -> int:
    need(isinstance(tensors, (tuple, list)) and len(tensors) <= _MOST_PARTS)
    need(all(value_of(each).dtype == b.result.dtype for each in tensors))
    axis = _axis(dim, b.result.dim())
    if axis == b.result.dim() - 1:
        return b.add("cat", [b.add("unsqueeze", [b.tensor(each)], [axis]) for each in tensors], [axis, True])
    return b.add("reshape", [b.add("cat", [b.tensor(each) for each in tensors], [axis, True])], b.result.shape)


def assigned(tensor: Tensor, index: Any, values: Any) -> Tensor:
    """What `tensor[index] = values` would leave in it."""
    result = tensor.clone()
    result[index] = values
    return result


@_rule(assigned)
def _assigned(b: Builder, tensor: fx.Node, index: Any, values: Any) -> int:
    entries = _spelt_out(index, _rank(tensor))
    need(all(isinstance(each, slice) for each in entries) and getattr(value_of(values), "ndim", 0) <= _rank(tensor))
    return b.add("scatter", [b.tensor(tensor), b.operand(values)], list(itertools.chain(*map(_bounds, entries))))


# Arithmetic. Each name here is a row of src/program/pointwise.hpp, or is made of some.


def _row(name: str, *defaults: tuple[str, Any]) -> Rule:
    """One tensor, then numbers with these names and defaults."""

    def rule(b: Builder, input: fx.Node, *args: Any, inplace: bool = False, **kwargs: Any) -> int:
        numbers = dict(defaults) | dict(zip(dict(defaults), args, strict=False)) | kwargs
        need(
            b.result.dtype != torch.bool
            and len(numbers) == len(defaults)
            and not (inplace or any(args[len(defaults) :]))
        )
        return b.add(name, [b.tensor(input), *map(b.constant, numbers.values())])

    return rule


_UNARY = "neg abs square reciprocal sqrt rsqrt exp expm1 log log1p sin cos tanh atan erf sigmoid silu mish relu"
for _name in (*_UNARY.split(), "hardsigmoid", "hardswish"):
    _rule(_name)(_row(_name))
_rule("leaky_relu")(_row("leaky_relu", ("negative_slope", 0.01)))
_rule("elu")(_row("elu", ("alpha", 1.0)))
_rule("softplus")(_row("softplus", ("beta", 1.0), ("threshold", 20.0)))
_rule("clamp_min")(_row("clamp_min", ("min", None)))
_rule("clamp_max")(_row("clamp_max", ("max", None)))


def _binary(name: str) -> Rule:
    def rule(b: Builder, input: Any, other: Any) -> int:
        need(b.result.dtype != torch.bool or name == "mul")
        return b.add(name, [b.operand(input), b.operand(other)])

    return rule


for _name in ("mul", "logaddexp", "maximum", "minimum"):
    _rule(_name)(_binary(_name))


def _sum_of(sign: int) -> Rule:
    def rule(b: Builder, input: Any, other: Any, *, alpha: Any = 1) -> int:
        if alpha == 1:
            return _binary("add" if sign > 0 else "sub")(b, input, other)
        need(isinstance(alpha, (int, float)) and isinstance(input, fx.Node) and isinstance(other, fx.Node))
        return b.add("add_scaled", [b.tensor(input), b.tensor(other), b.constant(sign * alpha)])

    return rule


_rule("add")(_sum_of(1))
_rule("sub")(_sum_of(-1))


@_rule("div")
def _div(b: Builder, input: fx.Node, other: Any) -> int:
    if isinstance(other, fx.Node):
        return b.add("div", [b.tensor(input), b.tensor(other)])
    need(isinstance(other, (int, float)) and other != 0)
    return b.add("mul", [b.tensor(input), b.constant(1 / other)])


@_rule("addcmul")
def _addcmul(b: Builder, input: fx.Node, tensor1: fx.Node, tensor2: fx.Node, *, value: Any = 1) -> int:
    need(value == 1)
    return b.add("addcmul", [b.tensor(each) for each in (input, tensor1, tensor2)])


@_rule("pow")
def _pow(b: Builder, input: Any, exponent: Any) -> int:
    need(isinstance(input, fx.Node) and isinstance(exponent, (int, float)) and exponent not in (0, 1, -2))
    x, shortcuts = b.tensor(input), {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if exponent == 3:
        return b.add("mul", [b.add("square", [x]), x])
    return (
        b.add(shortcuts[exponent], [x])
        if exponent in shortcuts
        else b.add("pow", [x, b.constant(exponent, b.result.dtype)])
    )


@_rule("gelu")
def _gelu(b: Builder, input: fx.Node, approximate: str = "none") -> int:
    return b.add("gelu" if approximate == "none" else "gelu_tanh", [b.tensor(input)])


@_rule("softsign")
def _softsign(b: Builder, input: fx.Node) -> int:
    return b.add("div", [b.tensor(input), b.add("add", [b.add("abs", [b.tensor(input)]), b.constant(1)])])


@_rule("clamp")
def _clamp(b: Builder, input: fx.Node, min: Any = None, max: Any = None) -> int:
    value = b.tensor(input)
    for name, bound in ("clamp_min", min), ("clamp_max", max):
        need(bound == bound)
        value = value if bound is None else b.add(name, [value, b.constant(bound)])
    return value


def _comparison(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, other: Any) -> int:
        need(isinstance(input, fx.Node))
        dtype = value_of(input).dtype
        # Integers are compared as doubles, where eager would first round them to a float number's type.
        need(
            value_of(other).dtype == dtype
            if isinstance(value_of(other), Tensor)
            else dtype in COMPUTED or isinstance(other, int)
        )
        return b.add(name, [b.tensor(input), b.operand(other, dtype if dtype in COMPUTED else torch.float64)])

    return rule


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _rule(_name)(_comparison(_name))


@_rule("invert", "logical_not")
def _not(b: Builder, input: fx.Node) -> int:
    return _comparison("eq")(b, input, 0)


@_rule("where")
def _where(b: Builder, condition: fx.Node, input: Any, other: Any) -> int:
    return b.add("where", [b.tensor(condition), b.operand(input, b.result.dtype), b.operand(other, b.result.dtype)])


@_rule("masked_fill")
def _masked_fill(b: Builder, input: fx.Node, mask: fx.Node, value: Any) -> int:
    return b.add("contiguous", [_where(b, mask, value, input)], [False, True])


def complex_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))


@_rule(complex_product)
def _complex_product(b: Builder, first: fx.Node, second: fx.Node) -> int:
    need(b.result.dtype in (torch.float32, torch.float64))
    return b.add("complex_product", [b.tensor(first), b.tensor(second)])


# Rows

_LONGEST_ROW = 12000  # as in src/generate/threads.cpp


def _is_row(x: fx.Node, multiple: int) -> bool:
    example = value_of(x)
    width = example.shape[-1] if example.dim() else 0
    return example.dtype in FLOATS and isinstance(width, int) and 1 < width <= _LONGEST_ROW and width % multiple == 0


def _norm(b: Builder, name: str, x: fx.Node, parameters: list[Any], eps: Any, sizes: tuple[int, ...] = ()) -> int:
    need(b.result.dtype in FLOATS and isinstance(eps, (int, float)))
    # Under autocast everything is widened, which changes no value.
    need(all(each is None or b.result.dtype in (value_of(each).dtype, torch.float32) for each in parameters))
    return b.add(name, [b.tensor(each) for each in (x, *parameters)], sizes, [eps])


@_rule("layer_norm")
def _layer_norm(
    b: Builder, input: fx.Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> int:
    need(len(normalized_shape) == 1 and _is_row(input, 4) and (bias is None or weight is not None))
    return _norm(b, "layer_norm", input, [weight, bias], eps)


@_rule("rms_norm")
def _rms_norm(b: Builder, input: fx.Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> int:
    need(len(normalized_shape) == 1 and _is_row(input, 4))
    need(weight is None or value_of(weight).dtype == value_of(input).dtype)
    return _norm(b, "rms_norm", input, [weight], torch.finfo(torch.float32).eps if eps is None else eps)


@_rule("group_norm")
def _group_norm(
    b: Builder, input: fx.Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> int:
    need(_rank(input) > 2 and isinstance(num_groups, int))
    return _norm(b, "group_norm", input, [weight, bias], eps, (num_groups,))


def _reduction(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any, keepdim: bool = False) -> int:
        dims = dim if isinstance(dim, (tuple, list)) else [dim]
        need(_is_row(input, 1) and [_axis(each, _rank(input)) for each in dims] == [_rank(input) - 1])
        need(value_of(input).shape[-1] < 128 or _is_row(input, 16 // value_of(input).element_size()))
        rows = b.add(name, [b.tensor(input)])
        return rows if keepdim else b.add("select", [rows], [_rank(input) - 1, 0])

    return rule


_rule("mean")(_reduction("mean"))
_rule("sum")(_reduction("sum"))
