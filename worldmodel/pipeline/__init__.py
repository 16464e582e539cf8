"""The command line, the stages and the run folder: the one place that joins all three packages."""
