"""Under the user's own `torch.compile`, a graph that holds a fused module goes through our pass first."""

import contextlib
from typing import Any

from torch import fx

from epifuse._capture.dynamo import as_single_nodes
from epifuse._patterns.functions import function_classes, may_open
from epifuse._torch import comptime, translator_of
from epifuse.compiler import Pass


class _WithPass:
    def __init__(self, compiler: Any) -> None:
        self.compiler, self.exact = compiler, False

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        Pass(exact=self.exact)(module.graph)
        module.recompile()
        return self.compiler(module, inputs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiler, name)


def _put_pass_first(context: Any) -> None:
    output = translator_of(context).output
    if not isinstance(output.compiler_fn, _WithPass):
        output.compiler_fn = _WithPass(output.compiler_fn)
        whole = contextlib.ExitStack()  # the matcher cannot read a Function that Dynamo has traced
        whole.enter_context(as_single_nodes([*filter(may_open, function_classes())]))
        output.add_cleanup_hook(whole.close)
    output.compiler_fn.exact |= context.get_local("exact").as_python_constant()


def ask_for_pass(exact: bool) -> None:
    """Dynamo traces this."""
    comptime(_put_pass_first)
