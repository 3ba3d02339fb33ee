"""Analyses of one decision. Each has its queries, their computation, and its outputs.

Only `context` imports torch.
"""
