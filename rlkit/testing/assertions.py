"""How a check fails."""


def require(holds: object, message: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not holds:
        raise AssertionError(message)
