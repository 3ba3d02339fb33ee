"""Matrix products and attention, with float32 accumulation."""
