"""The world model and the policy for continuous actions, and for one long series."""
