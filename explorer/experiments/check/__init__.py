"""Regression checks: many questions run through several variants."""
