"""Most guards are on modules, classes and globals. Once they have held, they are skipped until one of those changes."""

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from epifuse import _torch
from epifuse._capture import words
from epifuse._capture.guard_tree import Guard, all_in, tree_of
from epifuse._capture.guards import Check
from epifuse._capture.survey import Survey
from epifuse._capture.variables import function_of_scope, list_of


class Shortcut(NamedTuple):
    is_open: Check
    rest: Check  # of Dynamo's guards
    subject: Hashable  # of the rest, beside the arguments. Blocks often have the same one
    watched: Mapping[int, Any]


class Shortcuts:
    """Makes them, for the blocks that share a capture."""

    def __init__(self, root: Any, globals_: dict[str, Any], read_in_python: Collection[str]) -> None:
        self._root, self._globals, self._read_in_python = root, globals_, read_in_python
        self._rests: dict[frozenset[int], Any] = {}

    @functools.cached_property
    def _tree(self) -> Guard:
        return tree_of(self._root)

    @functools.cached_property
    def _guards(self) -> list[tuple[int, str, Guard]]:
        """All of them, each with its manager's id and the Python that fetches its value."""
        return [(id(each.manager), each.manager.get_source(), each) for each in all_in(self._tree)]

    def _survey(self, scope: dict[str, Any], earlier: Mapping[int, Any]) -> Survey:
        values = {"L['module']": scope["module"], "L['forward']": scope["forward"], "G": self._globals}
        sources = ((each, each.manager.get_source()) for *_, each in self._tree.children)
        roots = [(each, values[source]) for each, source in sources if source in values]
        survey = Survey(roots, (), earlier)
        # A test that two objects are one can be left out only if neither may change.
        loose = {text for key, _, each in self._guards if key not in survey.reached for text in each.pairs}
        return Survey(roots, loose, earlier) if loose else survey

    def from_now(self, scope: dict[str, Any], failed: Shortcut | None = None) -> Shortcut | None:
        """It may be taken if all the guards are found to hold while it is open. It keeps no module or tensor alive.

        It does without whatever has changed since `failed` was made.
        """
        if not words.dicts_have_versions():
            return None
        survey = self._survey(scope, failed.watched if failed else {})
        if (skipped := frozenset(survey.skipped)) not in self._rests:
            self._rests[skipped] = self._root.clone_manager(lambda each: id(each) not in skipped)
        others = (each for each in all_in(self._tree, skipped) if "NO_TENSOR_ALIASING" in each.tests)
        given = "".join(f"id({each.manager.get_source()}), " for each in others)
        # TensorGuards refuses a tensor that it is given twice, as a tied weight would be.
        found = (
            (text, survey.tensors[key]) for key, text, _ in self._guards if key in skipped and key in survey.tensors
        )
        tensors = dict({id(tensor): (text, tensor) for text, tensor in found}.values())
        watch = words.Words(survey.words, [scope["forward"], *survey.living])
        alike = _torch.TensorGuards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        names = {
            "are_unchanged": watch.are_unchanged,
            "are_alike": alike.check,
            "are_others": frozenset(map(id, tensors.values())).isdisjoint,
            "kept": survey.constants,
            "module": id(scope["module"]),
            "forward": id(scope["forward"]),
        }
        text = "id(L['module']) == module and id(L['forward']) == forward and are_unchanged()"
        text += f" and are_alike(*{list_of(*tensors)}) and are_others(({given}))"
        rest = self._rests[skipped]
        return Shortcut(function_of_scope(text, self._globals, names), rest.check, self._subject(survey), watch.values)

    def _subject(self, survey: Survey) -> Hashable:
        read = [key for key, text, _ in self._guards if text in self._read_in_python]
        return frozenset((each, survey.reached.get(each)) for each in (*survey.frontier, *read, id(self)))
