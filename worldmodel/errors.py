"""Failures that the user can act on. The command line prints them without a traceback."""


class InputError(ValueError):
    """A table, config or run folder cannot be used. The message says what to change."""


class TrainingError(RuntimeError):
    """A stage could not finish, and saved nothing."""
