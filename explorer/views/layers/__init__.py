"""Pane 2: charts by layer, maps and circuits."""
