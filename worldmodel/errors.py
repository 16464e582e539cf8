"""Failures that the user can act on. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A table, config or run folder cannot be used. The message says what to change."""


class TrainingError(RuntimeError):
    """A stage could not finish, and saved nothing."""


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an optional extra."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f'This needs {error.name}. Run: pip install "worldmodel[{extra}]"'
        ) from error
