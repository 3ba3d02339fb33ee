"""Pane 4: tables of units and paths."""
