"""Dynamo's C++ takes any error in a guard for a miss, and so would swallow Ctrl-C. Its Python guards are run here."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from epifuse._capture import causes
from epifuse._capture.process import works_alone
from epifuse._capture.variables import function_of_scope
from epifuse._torch import GuardManager, RootGuardManager

Check = Callable[[dict[str, Any]], bool]


class Guards:
    def __init__(self) -> None:
        self._taken: list[tuple[str, Any]] = []
        self._turn = threading.RLock()  # a shorter check shares the state of those guards that compare two objects

    @property
    def sources(self) -> set[str]:
        """Of the values that they are given."""
        return {source for source, _ in self._taken}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        def take(manager: Any, function: Any, *_: Any, **__: Any) -> None:
            self._taken.append((manager.get_source(), function))

        with (
            mock.patch.object(GuardManager, "add_lambda_guard", take),
            mock.patch.object(RootGuardManager, "add_epilogue_lambda_guard", take),
        ):
            yield

    def joined(self, root: Any, globals_: dict[str, Any], last: Check) -> Callable[..., bool]:
        """Dynamo's check, then what was taken out of it, and then `last`. The first may be given shorter."""
        names = {"taken": [function for _, function in self._taken], "last": last}
        calls = [f"taken[{place}]({source})" for place, (source, _) in enumerate(self._taken)]
        check = function_of_scope(" and ".join([*calls, "last(L)"]), globals_, names)
        turn = self._turn

        def holds(scope: dict[str, Any], dynamos: Check = root.check) -> bool:
            try:
                with turn:
                    has_passed = dynamos(scope)
                    # It may still run Python, as for a property. Only a signal there gives a miss and then a hit.
                    if not has_passed and dynamos(scope) and works_alone():
                        raise KeyboardInterrupt
                return has_passed and check(scope)
            except SystemError as error:  # its C++ has returned with an error still set
                raise error.__cause__ or error from None
            except (AttributeError, LookupError, TypeError, ArithmeticError):  # what it read is no longer there
                pass
            return False

        return holds

    def why_not(self, root: Any, scope: dict[str, Any]) -> str:
        """For a scope in which they do not hold."""
        with contextlib.suppress(Exception), self._turn:  # what they read may no longer be there
            if not (verdict := root.check_verbose(scope)).result:
                return causes.of_failed_guard(verdict.verbose_code_parts[0])
        return "a length left the range that its graph was for, or a class, function or setting that it reads changed"
