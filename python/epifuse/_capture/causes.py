"""Puts what Dynamo says of a failed guard or trace in the model's own terms."""

import re
from pathlib import Path

import torch

_LONGEST = 160
_SPELLINGS = [
    (r"\s+#.*", ""),
    (r"L\['module'\]", "self"),
    (r"L\['kwargs'\]\['(\w+)'\]", r"\1"),
    (r"L\['(\w+)'\]", r"\1"),
    (r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", ".")),
    (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
    (r"\.(\d+)(?=\.[a-z_])", r"[\1]"),
    (r"___dict_contains\(('\w+'), (.*?)\)", r"\1 in \2"),
]


def of_failed_guard(text: str) -> str:
    text = text.strip().partition("\n")[0]
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    if found := re.match(r"expected type of '(.*?)' to be", text):
        return f"{found[1]} has another type"
    if found := re.match(r"tensor '(.*)' (\w+)( key set)? mismatch", text):
        return f"{found[1]} has another {'device or mode' if found[3] else found[2]}"
    return f"this no longer held: {text[:_LONGEST]}"


def of_failed_trace(error: BaseException) -> str:
    """Its heading, the first sentence of its explanation, and the lines of the model that it had reached."""
    text = str(error).strip() or type(error).__name__
    explanation = re.search(r"Explanation: (.*?)(?:\.\s|\.?$)", text, re.MULTILINE)
    # Of an error in the model or in an operator, the error itself says more.
    detail = (
        re.search(r"Developer debug context: ((?:raised exception|TypeError) .*)|: (got \w+\(.*)", text) or explanation
    )
    parts = [text.splitlines()[0].rstrip("."), *filter(None, detail.groups() if detail else ())]
    frames = [each for each in getattr(error, "real_stack", None) or () if _is_models(each.filename)]
    places = dict.fromkeys(f"{Path(each.filename).name}:{each.lineno}" for each in frames[:1] + frames[-1:])
    return ". ".join(each[:_LONGEST] for each in parts) + f" (at {', in '.join(places)})" * bool(places)


def _is_models(file: str) -> bool:
    return not any(Path(file).is_relative_to(each) for each in (Path(torch.__file__).parent, Path(__file__).parents[1]))
