"""Scenarios, the tool loop and the search for decisions in a reply."""
