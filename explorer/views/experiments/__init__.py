"""The screens of checks and studies."""
