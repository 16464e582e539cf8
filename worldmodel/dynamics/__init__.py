"""The recurrent world model: its encoder, heads, training module and diagnostics."""
