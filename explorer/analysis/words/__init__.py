"""Text ablation: the effect of removing segments of the prompt or of the reasoning."""
