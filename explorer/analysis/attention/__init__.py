"""Attention from the decision token: its weights, and the effects of knocking it out."""
