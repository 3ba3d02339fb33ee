"""From a run's interventions to tensor edits, and the hooks that apply them."""
