"""Logs of messages, requests and responses, parsed into conversations."""
