"""A model's hook points, discovered by tracing one forward pass."""
