"""Effect maps: one kind of unit changed at each layer and token."""
