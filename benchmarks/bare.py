"""Jobs in a module that imports next to nothing, so that a stock worker pays for no import."""

import time


def nothing() -> None:
    pass


def hold() -> None:
    time.sleep(3600)
