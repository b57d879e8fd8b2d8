"""Whether a piece of training gains more on the GPU than it costs the host: by a rule, so that gradients repeat."""

import torch

_LEAST_GAIN = 3e-4  # seconds. A span, or a dozen launches, cost a slow host about so much more than eager's own calls


def repays_the_host(device: torch.device, bytes_spared: int) -> bool:
    """The gain is given as the memory traffic that would take as long."""
    if device.type != "cuda":
        return True
    gpu = torch.cuda.get_device_properties(device)
    return bytes_spared >= _LEAST_GAIN * 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
