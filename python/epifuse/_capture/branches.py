"""Lets a link pass `if mask.all():` and `if pad in tokens:`. The trace takes this call's branch, and later ones ask."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from epifuse import _torch
from epifuse._capture.flag import Uncapturable
from epifuse._capture.linked import run_block
from epifuse._capture.variables import reader_of, tensor_node_in, value_in
from epifuse._patterns.effects import changes_mode, draws_at_random, edited_by
from epifuse._patterns.spelling import function_of, is_barrier, memories_in, name_of


class _Question(NamedTuple):
    tensor: fx.Node
    number: int | None  # whether it holds this, or else whether it is true


def _tests_truth(opname: str) -> bool:
    return opname in ("TO_BOOL", "UNARY_NOT") or (opname.startswith("POP_JUMP") and opname.endswith(("TRUE", "FALSE")))


def _behind(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    found = list(nodes)
    for node in found:
        found += [each for each in node.all_input_nodes if each not in found]
    return sorted(set(found))


def _answer(x: Tensor, number: int | None) -> bool:
    return bool(x) if number is None else number in x


def _asker_of(questions: Sequence[_Question], globals_: dict[str, Any]) -> Callable[[dict[str, Any]], list[bool]]:
    graph, made = fx.Graph(), dict[fx.Node, fx.Node]()
    nodes = sorted(_behind([each.tensor for each in questions]), key=lambda node: node.op != "placeholder")
    for node in nodes:
        made[node] = graph.node_copy(node, made.__getitem__)
    graph.output([graph.call_function(_answer, (made[tensor], number)) for tensor, number in questions])
    function, read = function_of(graph), reader_of([each for each in nodes if each.op == "placeholder"], globals_)
    return lambda scope: function(*read(scope))


def _can_be_asked_first(question: fx.Node) -> bool:
    nodes = _behind([question])
    if not all(each.op == "placeholder" or (name_of(each) and not is_barrier(each)) for each in nodes):
        return False
    others = (each for each in question.graph.nodes if each.target not in (run_block, _asked))
    edits = [None if changes_mode(each) else edited_by(each) for each in others]
    is_edited = any(each is None or not {*memories_in(nodes)}.isdisjoint(memories_in(each)) for each in edits)
    return not is_edited and not any(map(draws_at_random, nodes))


class Branches:
    def __init__(self, output: Any) -> None:
        self._output = output
        self._answers: dict[_Question, bool] = {}

    def before_step(self, translator: Any, opname: str) -> None:
        stack, asks_for_number = translator.stack, opname == "CONTAINS_OP"
        if not (_tests_truth(opname) or asks_for_number) or (tensor := tensor_node_in(stack[-1])) is None:
            return
        if asks_for_number and type(value_in(stack[-2])) is not int:
            return
        if not _can_be_asked_first(tensor):
            raise Uncapturable("it reads a tensor's values on the host, after work that they may depend on")
        question = _Question(tensor, stack[-2].as_python_constant() if asks_for_number else None)
        with _torch.outside_fake_mode():
            (answer,) = _asker_of([question], self._output.global_scope)(self._output.local_scope)
        self._answers[question] = answer
        tensor.graph.call_function(_asked, (tensor,))
        stack[-1] = _torch.ConstantVariable.create((question.number,) * answer if asks_for_number else answer)

    def take_out(self, graph: fx.Graph) -> Callable[[dict[str, Any]], bool]:
        """Returns whether a call would take the same branches."""
        if not self._answers:
            return lambda scope: True
        ask, answers = _asker_of([*self._answers], self._output.global_scope), [*self._answers.values()]
        for node in reversed(_behind(graph.find_nodes(op="call_function", target=_asked))):
            if not node.users and node.op != "placeholder":
                graph.erase_node(node)
        return lambda scope: ask(scope) == answers


def _asked(question: Any) -> None:
    """Keeps Dynamo from dropping what only the question reads."""
