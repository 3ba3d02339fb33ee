"""The screen's state: cursors, selections, and the analysis parameters derived from them."""
