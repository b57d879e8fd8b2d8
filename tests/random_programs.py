"""Seeded random chains of the operators that programs take, on inputs with odd layouts, written out as Python."""

import random

import torch
import torch.nn.functional as F

WIDTHS = [8, 12, 16, 24, 40, 64, 100, 128, 136, 7, 33, 264]
UNARY = [
    *(f"torch.{name}({{x}})" for name in ("neg", "abs", "square", "sin", "cos", "tanh", "atan", "erf", "sigmoid")),
    *(f"F.{name}({{x}})" for name in ("silu", "gelu", "mish", "relu", "leaky_relu", "elu", "softplus", "softsign")),
    "F.gelu({x}, approximate='tanh')",
    "F.hardswish({x}) + F.hardsigmoid({x})",
    "{x}.clamp(-3, 3).exp()",
    "({x}.abs() + 0.5).log()",
    "({x}.abs() + 0.5).rsqrt()",
    "({x}.abs() + 0.5) ** 1.5",
    "{x}.clamp(min=-1.5, max=2) ** 3",
    "3 / ({x}.abs() + 1)",
    "1.5 - {x} / 3",
    "{x} * 0.75 + 1",
    "torch.where({x} > 0.5, {x}, 0.25)",
    "{x}.float()",
    "{x}.to(dtype)",
    "{x}.contiguous()",
    "{x}.clone()",
]
BINARY = [
    "{x} + {y}",
    "{y} + {x}",
    "{x} - {y}",
    "{x} * {y}",
    "{x} / ({y}.abs() + 1)",
    "torch.add({x}, {y}, alpha=0.5)",
    "torch.addcmul({x}, {y}, {x})",
    "torch.maximum({x}, {y})",
    "torch.logaddexp({x}, {y}.to({x}.dtype))",
    "torch.where({y} < 0, {x}, {y})",
    "{x}.masked_fill({y} > 0.5, -2.0)",
    "({x} * 2).add_({y})",
]
ROWS = [
    "F.layer_norm({x}, ({n},))",
    "F.layer_norm({x}, ({n},), {w}, {w})",
    "F.rms_norm({x}, ({n},), {w}, 1e-6)",
    "{x} * ({x}.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()",
    "{x} - {x}.mean(-1, keepdim=True)",
    "{x}.sum(-1)",
]
MOVES = [
    "{x}.transpose({a}, {b})",
    "{x}.transpose({a}, {b}).contiguous()",
    "{x}.flatten({a})",
    "{x}.unflatten(-1, (2, -1))",
    "{x}.unflatten(-1, (-1, 4))",
    "{x}.unsqueeze({a})",
    "{x}.unsqueeze({a}).expand(*{x}.shape[:{a}], 2, *{x}.shape[{a}:])",
    "{x}.select({a}, -1)",
    "{x}[..., 1:]",
    "{x}[..., ::2]",
    "{x}[1:, None]",
    "{x}.chunk(2, {a})[1]",
    "{x}.chunk(4, -1)[2]",
    "torch.cat([{x}, {x}.tanh()], {a})",
    "torch.cat([-{x}[..., {n} // 2:], {x}[..., :{n} // 2]], -1)",
    "torch.stack([{x}, {x} * 2], {a})",
    "torch.stack([-{x}[..., 1::2], {x}[..., ::2]], -1).flatten(-2)",
    "interleaved({x})",
    "patched({x})",
    "turned({x})",
    "F.group_norm({x}.contiguous(), 2, {c}, {c})",
]


def interleaved(x):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 1::2] * 2
    out[..., 1::2] = x[..., 0::2] + 1
    return out


def patched(x):
    out = x + 1
    out[1:, ..., 2:5] = 0.5
    return out


def turned(x):
    pairs = torch.view_as_complex(x.float().contiguous().clone().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(x.float().tanh().contiguous().unflatten(-1, (-1, 2))))


class RandomProgram:
    """`function(*inputs)` returns a few tensors. `source` is its text."""

    def __init__(self, seed, device, scale=1):
        self.chance, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.chance.choice([torch.float32, torch.bfloat16, torch.float16])
        self.names = {**globals(), "F": F, "dtype": self.dtype}
        self.inputs, lines = [], []
        sizes = [self.chance.choice([1, 2, 3, 8, 12, 17]) for _ in range(self.chance.randint(1, 3))]
        sizes[0] *= scale
        values = [self.new_input([*sizes, self.chance.choice(WIDTHS)], self.dtype)]
        while len(lines) < 6:
            name, text = f"v{len(lines)}", self.expression(self.chance.choice(values[-2:]), values)
            try:
                self.names[name] = result = eval(text, self.names)
            except (RuntimeError, IndexError, ValueError):
                continue
            is_degenerate = "_norm" in text and result.shape[-1] < 3  # its gradient is all rounding
            if not is_degenerate and 0 < result.dim() < 6 and 0 < result.numel() < 200_000 * scale:
                lines.append(f"    {name} = {text}")
                values.append(name)
        results = dict.fromkeys([self.chance.choice(values[1:]), *values[-2:]])
        arguments = ", ".join(f"x{place}" for place in range(len(self.inputs)))
        self.source = "\n".join([f"def program_{seed}({arguments}):", *lines, f"    return {', '.join(results)}"])
        exec(self.source, self.names)
        self.function = self.names[f"program_{seed}"]

    def new_input(self, shape, dtype):
        layout = self.chance.choice(["plain"] * 4 + ["permuted", "cut", "misaligned"])
        order = self.chance.sample(range(len(shape)), len(shape)) if layout == "permuted" else range(len(shape))
        sizes = [shape[axis] for axis in order]
        if layout == "cut" and sizes:
            sizes[-1] += 8
        count = torch.Size(sizes).numel()
        memory = torch.randn(count + 1, generator=self.generator).to(self.device, dtype)
        x = memory[int(layout == "misaligned") :][:count].view(sizes)
        x = x.permute([list(order).index(axis) for axis in range(len(shape))])
        self.inputs.append(x[..., 8:] if layout == "cut" and sizes else x)
        self.names[f"x{len(self.inputs) - 1}"] = self.inputs[-1]
        return f"x{len(self.inputs) - 1}"

    def partner(self, x, values):
        alike = [name for name in values if self.names[name].shape == x.shape]
        if self.chance.random() < 0.4:
            return self.chance.choice(alike)
        shape = [size if self.chance.random() < 0.6 else 1 for size in x.shape[self.chance.randint(0, x.dim() - 1) :]]
        return self.new_input(shape, self.chance.choice([x.dtype, x.dtype, torch.float32]))

    def expression(self, name, values):
        x, text = self.names[name], self.chance.choice(self.chance.choice([UNARY, BINARY, ROWS, MOVES, MOVES]))
        fields = {"x": name, "n": x.shape[-1], "a": self.chance.randrange(x.dim()), "b": self.chance.randrange(x.dim())}
        if "{y}" in text:
            fields["y"] = self.partner(x, values)
        for field, size in ("w", x.shape[-1:]), ("c", x.shape[1:2]):
            if f"{{{field}}}" in text:
                fields[field] = self.new_input(list(size), x.dtype)
        return text.format(**fields)
