"""Analyses across many prompts, and statistical tests of which units recur."""
