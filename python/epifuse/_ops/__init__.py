"""The operations: their definitions, autograd, fake tensors and routes."""
