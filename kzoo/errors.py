"""The error that kzoo raises for a fault in what the user gave it."""

__all__ = ["InputError"]


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the cause and what to do."""
