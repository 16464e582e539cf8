"""From a table to `Episodes`: reading, alignment, splits, scaling and batches."""
