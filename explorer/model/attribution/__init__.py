"""The logit lens, direct logit attribution and gradient-based estimates."""
