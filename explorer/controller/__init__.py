"""Controllers for a live exploration and for a replay."""
