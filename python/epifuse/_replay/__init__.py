"""Replays a block's kernels as a CUDA graph, where the same call keeps coming and the GPU would wait for the host."""
