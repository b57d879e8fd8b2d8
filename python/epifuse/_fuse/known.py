"""The short list of modules that cannot be followed but are known. A name suggests one, and probes must confirm it."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epifuse import _definitions
from epifuse._compare import inexactness
from epifuse._embedding import timestep_embedding
from epifuse._form import Form, form_of
from epifuse._fuse.guards import original_class
from epifuse._fuse.shadow import Place, is_constant
from epifuse._patterns.spelling import name_of
from epifuse._routing import FLOATS

if TYPE_CHECKING:
    from epifuse._fuse.symbols import Symbol

# DiffSinger's. In float16 its SwiGLU reads the peak on the host and rescales, which comes close to a clamp.
_GLUS = {
    "ATanGLU": form_of("atan", True),
    "SoftSignGLU": form_of("softsign", True),
    "DoubleSoftSignGLU": form_of("softsign", True, value_activation="softsign"),
    "SwiGLU": form_of("silu", True),
}
_HALF_SWIGLU = form_of("silu", True, clamp=1000.0)


def has_known_name(module: nn.Module) -> bool:
    is_bare = not (module._modules or module._parameters or module._buffers)
    return is_bare and type(module).__name__ in (*_GLUS, *EMBEDDINGS)


def _settings(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, value) for name, value in vars(module).items() if not name.startswith("_") and name != "training"
    )


def _confirmed(check: Callable[..., bool], module: nn.Module, *arguments: Any) -> bool:
    """Runs a check on real CPU tensors, outside the recording."""
    with (
        torch._C.DisableTorchFunction(),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        state = torch.get_rng_state()
        try:
            return check(module, *arguments) and torch.equal(state, torch.get_rng_state())
        except Exception:
            return False


def _forward_of(module: nn.Module, training: bool, **parameters: Tensor) -> Callable[[Tensor], Tensor]:
    twin = object.__new__(original_class(module))
    vars(twin).update(copy.copy(vars(module)), training=training, _parameters={**module._parameters, **parameters})
    return twin.forward


def _noise(*shape: int, decades: float = 0) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = 10 ** (decades * torch.rand(shape, generator=generator, dtype=torch.float32) ** 2)
    return torch.randn(shape, generator=generator, dtype=torch.float32) * sizes


def _gradients_agree(
    ours: Callable[[Tensor], Tensor], theirs: Callable[[Tensor], Tensor], x: Tensor, *more: Tensor
) -> bool:
    results = ours(x.requires_grad_()), theirs(x)
    grad = _noise(*results[0].shape, 1, decades=3).squeeze(-1)
    pairs = zip(*(torch.autograd.grad(y, (x, *more), grad) for y in results), strict=True)
    return all((a - b).norm() <= 1e-4 * b.norm() for a, b in pairs)


def _is_glu(module: nn.Module, form: Form, dim: int) -> bool:
    def ours(x: Tensor, form: Form = form) -> Tensor:
        return _definitions.elementwise(x, None, None, None, dim, form)

    rescales = form.activation == "silu"
    for dtype, training, grad in itertools.product(FLOATS, (False, True), (False, True)):
        is_half, forward = dtype == torch.float16, _forward_of(module, training)
        x = _noise(8, 8, 8, decades=(0.5 if rescales else 4) if is_half else 17).to(dtype).requires_grad_(grad)
        if inexactness(forward(x).detach(), ours(x).detach()):
            return False
        if is_half and rescales:
            large = (60 * _noise(8, 8, 8)).half()
            if not torch.allclose(forward(large), ours(large, _HALF_SWIGLU), rtol=0.01, atol=0.01):
                return False
    return all(
        _gradients_agree(ours, _forward_of(module, training), _noise(8, 8, 8, decades=1)) for training in (False, True)
    )


def _is_timesteps(module: nn.Module, dim: int, flip: bool, shift: float, scale: float) -> bool:
    for dtype, training in itertools.product((*FLOATS, torch.int64), (False, True)):
        t = _noise(64, decades=4).to(dtype)
        if inexactness(
            _forward_of(module, training)(t),
            _definitions.timestep_embedding(t, dim, flip, shift, scale, 10000, torch.float32),
        ):
            return False
    return True


def _written_out(t: Tensor, half: int) -> Tensor:
    angles = t[:, None] * torch.arange(half, device=t.device).mul(-math.log(10000) / (half - 1)).exp()
    return torch.cat([angles.sin(), angles.cos()], -1)


def _is_sinusoid(module: nn.Module, dim: int) -> bool:
    ours, shapes = functools.partial(_written_out, half=dim // 2), [(64,), (3, 1), (3, dim // 2)]
    for dtype, training, shape in itertools.product((*FLOATS, torch.float64, torch.int64), (False, True), shapes):
        t = _noise(*shape, decades=4).to(dtype)
        if inexactness(_forward_of(module, training)(t), ours(t)):
            return False
    t = _noise(64).requires_grad_()  # so that it takes the definition, whose frequencies the GPU's kernel has
    if inexactness(sinusoid(t, dim).detach(), ours(t).detach()):
        return False
    return all(_gradients_agree(ours, _forward_of(module, training), _noise(64)) for training in (False, True))


def _is_layer_norm(module: nn.LayerNorm) -> bool:
    (channels,) = module.normalized_shape
    values = {
        name: _noise(channels, index + 1)[:, 0].clone().requires_grad_()
        for index, name in enumerate(("weight", "bias"))
    }
    parameters = {name: value for name, value in values.items() if module._parameters[name] is not None}
    ours: Callable[..., Tensor] = functools.partial(
        F.layer_norm, normalized_shape=(channels,), eps=module.eps, **parameters
    )
    for dtype, training in itertools.product(FLOATS, (False, True)):
        x, forward = _noise(2, 5, channels, decades=3).to(dtype), _forward_of(module, training, **parameters)
        tolerance = 16 * torch.finfo(dtype).eps
        if not torch.allclose(forward(x).float(), ours(x.float()), rtol=tolerance, atol=tolerance):
            return False
    return _gradients_agree(ours, _forward_of(module, True, **parameters), _noise(2, 5, channels), *parameters.values())


def is_layer_norm(module: nn.Module) -> bool:
    """Whether it is a subclass of LayerNorm whose own forward changes only dtypes."""
    return isinstance(module, nn.LayerNorm) and _confirmed(_is_layer_norm, module)


def timesteps(t: Tensor, dim: int, flip: bool, shift: float, scale: float) -> Tensor:
    return timestep_embedding(t, dim, flip_sin_to_cos=flip, downscale_freq_shift=shift, scale=scale)


def sinusoid(t: Tensor, dim: int) -> Tensor:
    """DiffSinger's. With this shift and period, diffusers' formula divides by 1 and so rounds as this one does."""
    half = dim // 2
    if t.dim() != 1 or t.dtype == torch.float64 or torch.get_default_dtype() != torch.float32:
        return _written_out(t, half)
    return timestep_embedding(t, 2 * half, downscale_freq_shift=half - 1, max_period=10000 ** (1 / (half - 1)))


# What stands in for each, the check of that, and the settings that both take.
EMBEDDINGS: dict[str, tuple[Callable[..., Tensor], Callable[..., bool], tuple[str, ...]]] = {
    "Timesteps": (timesteps, _is_timesteps, ("num_channels", "flip_sin_to_cos", "downscale_freq_shift", "scale")),
    "SinusoidalPosEmb": (sinusoid, _is_sinusoid, ("dim",)),
}


def record(place: Place, x: "Symbol") -> Any:
    """Records what a known module computes and returns its result, or returns None."""
    module, tracer = place.module, place.tracer
    if not has_known_name(module) or not all(is_constant(value) for _, value in _settings(module)):
        return None
    settings = {name: place.read(name) for name, _ in _settings(module)}

    def confirmed(check: Callable[..., bool], *arguments: Any) -> bool:
        key = (place.kind, *settings.items())
        if key not in tracer.verdicts:
            tracer.verdicts[key] = _confirmed(check, module, *arguments)
        return tracer.verdicts[key]

    if place.kind.__name__ in EMBEDDINGS:
        function, check, names = EMBEDDINGS[place.kind.__name__]
        options, recording = [settings.get(name) for name in names], tracer.recording
        return recording.symbol(recording.add(function, x, *options)) if confirmed(check, *options) else None

    form, dim = _GLUS[place.kind.__name__], settings.get("dim", -1)
    if not confirmed(_is_glu, form, dim):
        return None
    if form.activation != "silu":
        return _definitions.elementwise(x, None, None, None, dim, form)
    # Its dtype is certain only where it is the site's input, or a linear layer's result.
    tracer.asked_half, follows_linear = True, name_of(x.node) == "linear"
    if not tracer.half and (follows_linear or x.node.op == "placeholder"):
        return _definitions.elementwise(x, None, None, None, dim, form)
    if not (tracer.half and follows_linear):
        return None
    tracer.inexact_scopes.append(tracer.recording.scope)
    return None if tracer.exact else _definitions.elementwise(x, None, None, None, dim, _HALF_SWIGLU)
