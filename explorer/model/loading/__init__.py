"""From a model's name to weights on a device that have passed the self-check."""
