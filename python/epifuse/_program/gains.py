"""Whether a piece of training gains more on the GPU than it costs the host: by a rule, so that gradients repeat."""

import torch

_LAUNCH_SECONDS = 2.5e-5  # of a slow host, with the launch's allocations


def repays_the_host(device: torch.device, bytes_spared: int, more_launches: int) -> bool:
    """The gain is given as the memory traffic that would take as long."""
    if device.type != "cuda":
        return True
    gpu = torch.cuda.get_device_properties(device)
    bandwidth = 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    return bytes_spared / bandwidth >= more_launches * _LAUNCH_SECONDS
