"""Neurons, heads and sublayers: estimates, measured effects and descriptions."""
