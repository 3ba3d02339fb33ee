"""Pane 1: the conversation, its tints and its text segments."""
