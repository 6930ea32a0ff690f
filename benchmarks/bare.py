"""A job that does nothing, in a module that imports nothing, so that a stock worker pays for no import."""


def nothing() -> None:
    pass
