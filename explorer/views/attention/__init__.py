"""Pane 3: attention weights and knockout effects."""
