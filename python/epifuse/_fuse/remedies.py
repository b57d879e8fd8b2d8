"""What a user can do about each reason in the report. The first row that has a phrase of the reason counts."""

from epifuse._capture.flag import OUR_FAULT

_REPORT = "please send us this report"
_OUTSIDE = "do that outside the block, or in a child module of its own"
REMEDIES: list[tuple[tuple[str, ...], str]] = [
    ((OUR_FAULT, "on the example, ", "does not give what its own forward gives"), _REPORT),
    (("this PyTorch has no",), "upgrade epifuse"),
    (("global hooks", "a mode is watching", "the reference route"), "call it outside that context"),
    (("we have no kernels for",), "see `epifuse info` for what is missing"),
    (("would not repay", "so few rows", "is faster while the GPU waits"), "nothing is lost; a larger batch may gain"),
    (("nothing that we run faster", "none of our kernels ran"), "nothing is lost"),
    (("a chain",), "nothing: the rest of the block is fused"),
    (("a lazy layer", "a rare branch", "not fused in the forward pass"), "nothing: later calls are fused"),
    (("has changed more than", "are using"), "pass what changes as a tensor, and call `fuse` again"),
    (("its very class", "cannot be subclassed"), "remove parametrisations, and use `super()` and `isinstance`"),
    (("could not start again",), "write `x = x + y` for `x += y`, and catch no error round tensor operations"),
    (("hooks", "changes what the block reads"), "remove the hook, or put it on the block itself"),
    (("a wrapper", "a forward of its own", "wrappers brought"), "remove the wrapper, or put it on the block itself"),
    (("a tensor subclass", " for a weight"), "keep tensor subclasses to the weights of linear layers"),
    (("its cache", "the whole cache", "another layer's cache"), "use a `DynamicCache`, or none"),
    (("values on the host", "Data-dependent"), f"use `torch.where`, or {_OUTSIDE}"),
    (("`random`",), "draw with `torch.rand`, or outside the block"),
    (("results are cached",), "keep the result in a buffer"),
    (("Dynamo is turned off",), "unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"),
    (("its graph raised",), f"if the model's own forward does not raise that too, {_REPORT}"),
]


def remedy_for(reason: str) -> str:
    return next((remedy for phrases, remedy in REMEDIES if any(each in reason for each in phrases)), _OUTSIDE)
