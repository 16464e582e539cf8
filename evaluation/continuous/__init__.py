"""Off-policy evaluation for continuous actions, and for one long series."""
