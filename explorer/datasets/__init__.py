"""User input files: scenarios, prompt tables and transcripts."""
