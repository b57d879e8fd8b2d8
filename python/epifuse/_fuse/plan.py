"""A site's plan: its forward recorded under every probe, rewritten, and turned back into a function."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from epifuse._fuse import known
from epifuse._fuse.guards import Binder, Guards, original_class
from epifuse._fuse.symbols import Untraceable
from epifuse._fuse.tracer import Probe, Tracer, is_product
from epifuse._patterns import remove_idle_dropout, rewrite
from epifuse._patterns.editor import INEXACT, Finding
from epifuse._routing import FLOATS


class Exactness(NamedTuple):
    in_eval: bool
    in_training: bool


@dataclasses.dataclass
class Variant:
    guards: Guards
    bind: Binder
    function: Callable[..., Any]
    unfused: Callable[..., Any]  # the graph in PyTorch's own operators


@dataclasses.dataclass
class Plan:
    exactness: Exactness
    inputs: int = 0
    # Indexed by 2 * training + whether float16 may be in use. None runs the original forward.
    variants: list[Variant | None] = dataclasses.field(default_factory=lambda: [None] * 4)
    depends_on_half: bool = False
    rewrites: list[Finding] = dataclasses.field(default_factory=list)
    misses: list[Finding] = dataclasses.field(default_factory=list)
    failure: str = ""

    @property
    def is_site(self) -> bool:
        """Whether it gains anything that the module's children do not gain by themselves."""
        return any(not finding.scope for finding in self.rewrites)

    def inlined_modules(self, site: nn.Module) -> list[nn.Module]:
        """The children whose work this plan does, in some variant."""
        inlined = []
        for variant in filter(None, self.variants):
            modules = variant.guards.modules(site) or []
            inlined += [module for index, module in enumerate(modules) if index not in variant.guards.called]
        return inlined


def _count_inputs(kind: type[nn.Module]) -> int:
    """A plan serves calls that give the required arguments, all tensors, and no others."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    required = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    if not required:
        raise Untraceable("its forward has no required argument")
    return len(required)


def _function_of(graph: fx.Graph) -> Callable[..., Any]:
    """The graph as a plain function, with none of a GraphModule's cost for each call."""
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<epifuse plan>", "exec"), namespace)
    return namespace["forward"]


def _fingerprint(tracer: Tracer) -> object:
    """What was recorded, without the nodes' names, which depend on attempts that were undone."""
    places = {node: place for place, node in enumerate(tracer.graph.nodes)}
    calls = [(node.target, repr(fx.map_arg((node.args, node.kwargs), lambda each: [places[each]]))) for node in places]
    return calls, list(tracer.guards.children), list(tracer.guards.tensors), list(tracer.guards.called)


def _layout(module: nn.Module) -> tuple[Any, ...]:
    return tuple((name, parameter.shape) for name, parameter in module.named_parameters())


class Planner:
    """Modules of one make share a plan, so a large model costs little more than one of its blocks."""

    def __init__(self, exactness: Exactness) -> None:
        self.exactness = exactness
        self._verdicts: dict[Any, Any] = {}
        self._sites: dict[type, list[tuple[Plan, Binder, Any]]] = {}

    def plan(self, module: nn.Module) -> Plan:
        kind = original_class(module)
        for plan, bind, layout in self._sites.get(kind, []):
            if bind(module) is not None and layout == _layout(module):
                return plan
        plan = Plan(self.exactness)
        for training in (module.training, not module.training):
            for half in (False, True):
                if half and not plan.depends_on_half:
                    plan.variants[2 * training + 1] = plan.variants[2 * training]
                    continue
                try:
                    plan.inputs = _count_inputs(kind)
                    plan.variants[2 * training + half] = self._variant(
                        module, plan, Probe(training, self.exactness[training], half)
                    )
                except Untraceable as error:
                    plan.failure = plan.failure or str(error)
        current = plan.variants[2 * module.training]
        # Guards say nothing of why a child was called as it is, nor of what only another variant reads.
        if current and not any(variant.guards.called for variant in plan.variants if variant):
            self._sites.setdefault(kind, []).append((plan, current.bind, _layout(module)))
        return plan

    def _variant(self, module: nn.Module, plan: Plan, probe: Probe) -> Variant | None:
        tracer = Tracer(module, plan.inputs, probe, self._verdicts)
        plan.depends_on_half |= tracer.asked_half
        recorded = _fingerprint(tracer)
        remove_idle_dropout(tracer.graph)
        unfused = _function_of(tracer.graph)
        editor = rewrite(tracer.graph, probe.exact, whole_graph=False)
        rewrites = list(editor.rewrites.values())
        for function, *_ in known.EMBEDDINGS.values():
            for node in tracer.graph.find_nodes(op="call_function", target=function):
                rewrites.append(Finding("timestep_embedding", f"dim {node.args[1]}", node.name, node.meta["scope"]))
        misses = editor.misses + _children_left(tracer)
        for scope, finding in itertools.product(tracer.inexact_scopes, rewrites):
            if (
                not probe.exact
                and finding.kind in ("mlp", "linear_glu")
                and scope[: len(finding.scope)] == finding.scope
            ):
                finding.exact = False
        _extend(plan.misses, misses)
        if all(finding.scope for finding in rewrites):
            return None
        self._confirm(module, plan.inputs, probe, tracer, recorded)
        _extend(plan.rewrites, rewrites)
        return Variant(tracer.guards, tracer.guards.compile(), _function_of(tracer.graph), unfused)

    def _confirm(self, module: nn.Module, inputs: int, probe: Probe, first: Tracer, recorded: object) -> None:
        """One probe misses a branch, so every other must give the same graph."""
        asked = bool(first.recording.asked)
        for dtype, device in itertools.product(FLOATS, ("cuda", "cpu")):
            for grad, autocast in itertools.product((True, False), repeat=2):
                changed = dataclasses.replace(probe, grad=grad, autocast=autocast, dtype=dtype, device=device)
                other = Tracer(module, inputs, changed, self._verdicts)
                if _fingerprint(other) != recorded:
                    raise Untraceable("its forward depends on the dtype, the device, the grad mode or autocast")
                asked |= bool(other.recording.asked)
                for ours, theirs in zip(first.guards.lists(), other.guards.lists(), strict=True):
                    ours += [entry for entry in theirs if entry not in ours]
            if not asked:
                return


def _children_left(tracer: Tracer) -> list[Finding]:
    layers = [(place, reason) for place, reason in tracer.called_as_is if is_product(place.module)]
    misses = [
        Finding("child", "", "", (place.name,), reason=f"it is called as it is: {reason}") for place, reason in layers
    ]
    if tracer.exact:
        misses += [Finding("glu", "SwiGLU in float16", "", scope, reason=INEXACT) for scope in tracer.inexact_scopes]
    return misses


def _extend(findings: list[Finding], more: list[Finding]) -> None:
    """Adds what another variant found at places that the earlier ones did not mention."""
    inexact = {(each.scope, each.kind) for each in more if not each.exact}
    for each in findings:
        each.exact &= (each.scope, each.kind) not in inexact
    seen = {(each.scope, each.kind) for each in findings}
    findings += [each for each in more if (each.scope, each.kind) not in seen]
