"""Ctrl-C and SIGTERM, for commands that stop in steps."""

import signal


def catch_signals() -> list[int]:
    """The list grows by one with each signal. The third ends the process, come what may."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        if len(caught) > 1:
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, catch)
    return caught
