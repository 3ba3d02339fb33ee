"""Queries over many prompts: studies and checks."""
