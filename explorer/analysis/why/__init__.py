"""The whole cause of a decision: the smallest set of context whose removal changes it."""
