"""The implementation of each command, called after argument parsing."""
