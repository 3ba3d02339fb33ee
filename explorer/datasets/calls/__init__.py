"""The model calls of a log: a request and its reply each, numbered in file order."""
