"""Export snapshots and sessions as JSON, CSV, HTML or images."""
