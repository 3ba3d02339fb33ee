"""Terminal primitives: safe text, lines, grids, plots and themes."""
