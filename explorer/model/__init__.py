"""Model loading and execution: full and incremental forward passes, and generation."""
