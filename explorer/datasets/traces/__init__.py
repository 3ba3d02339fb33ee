"""Adapters from traces and published data sets to `TraceRecord`, one module for each format."""
