"""Notices when one of PyTorch's operators is given another kernel. What was proved against the old one is then void."""

from epifuse._torch import python_kernels

_KEYS = ("CUDA", "CPU", "Composite", "Autograd", "Autocast")


class _Seen:
    count, generation = -1, 0
    names: tuple[str, ...] = ()


def generation() -> int:
    """Changes whenever `overridden` does. It is quick."""
    if len(python_kernels) != _Seen.count:
        kernels = sorted(python_kernels)
        names = [each for each in kernels if each.startswith("aten/") and each.rpartition("/")[2].startswith(_KEYS)]
        _Seen.generation += tuple(names) != _Seen.names
        _Seen.count, _Seen.names = len(kernels), tuple(names)
    return _Seen.generation


def overridden() -> tuple[str, ...]:
    generation()
    return _Seen.names
