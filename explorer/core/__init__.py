"""Immutable records shared by the worker, the UI and session files."""
