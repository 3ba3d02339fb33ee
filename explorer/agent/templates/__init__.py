"""Rendering conversations to token ids through a model's chat template."""
