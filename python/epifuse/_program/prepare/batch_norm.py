"""Parts a training batch norm from its statistics."""

import operator

import torch
from torch import fx

from epifuse._ops import overrides
from epifuse._ops.batch_norm import has_eagers_steps, normalised
from epifuse._ops.routing import FLOATS
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.history import as_saving_like
from epifuse._patterns.spelling import example_of, read, surely
from epifuse._patterns.symbols import elements_of, value_of
from epifuse._program.rules.rows import is_contiguous_or_channels_last
from epifuse._torch import spelt_out_settings

_LEAST = 2**21  # elements. With fewer the step waits on the host, which has more to do for two steps than for one


def split_statistics(node: fx.Node) -> None:
    call = read(node, "batch_norm") if node.target is torch.nn.functional.batch_norm else None
    if not (call and call["training"] is True and all(type(call[name]) is float for name in ("momentum", "eps"))):
        return
    given, mean, variance, weight, bias, _, momentum, eps = call.values()
    x, dtypes = value_of(given), {getattr(example_of(each), "dtype", None) for each in (mean, variance, weight, bias)}
    if x.dtype not in FLOATS or dtypes not in ({torch.float32}, {x.dtype if x.is_cuda else torch.float32}):
        return
    if not (surely(x.numel() > x.shape[1]) and is_contiguous_or_channels_last(x) and eps > 0):
        return
    key = (x.dtype, value_of(weight).dtype), x.device, x.dim(), spelt_out_settings(), overrides.generation()
    may_try = x.is_cuda and elements_of(node) >= _LEAST and not torch.cuda.is_current_stream_capturing()
    if not (x.is_cpu or (may_try and has_eagers_steps(*key))):
        return
    examples = tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2))
    taken = insert(node, "detach", given), mean, variance, momentum
    statistics = insert(node, torch.batch_norm_update_stats, *taken, example=examples)
    statistics.meta["epifuse_pure"] = False
    both = [insert(node, operator.getitem, statistics, place) for place in range(2)]
    result = insert(node, normalised, given, *both, weight, bias, eps, example=value_of(node))
    replace(node, as_saving_like(result, node))
