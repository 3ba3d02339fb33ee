"""The prepared step: each block traced once into instructions, which an interpreter replays for a few tokens."""
