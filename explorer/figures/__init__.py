"""Labelled arrays, and their matplotlib figures."""
