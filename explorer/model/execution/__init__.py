"""Forward passes: prefill, incremental and full executors, caches and generation."""
