"""Circuits of heads: discovery, scores, paths and head roles."""
