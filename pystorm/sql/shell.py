"""The prompt of `pystorm drill` and `pystorm hive`."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from pystorm.sql.dialects import Dialect
from pystorm.sql.output import FORMATS
from pystorm.sql.script import is_complete
from pystorm.sql.session import Session
from pystorm.sql.terminal import Terminal
from pystorm.storage.folder import make_folder
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import home

_HELP = f"""\
End a statement with ; to run it. Tab completes, and Up and Ctrl-R recall.
Ctrl-C cancels a statement. !format {"|".join(FORMATS)} sets the output. Ctrl-D or !quit leaves."""
_COMMAND = re.compile(r"\s*(!.*?|quit|exit|help)\s*;?\s*", re.IGNORECASE)
_KEYWORDS = """
    ALTER AND AS ASC AVG BETWEEN BY CASE CAST COALESCE COUNT CREATE DESC DESCRIBE DISTINCT DROP ELSE
    END EXISTS EXPLAIN EXTERNAL FALSE FOR FROM GROUP HAVING IN INSERT INTO IS JOIN LATERAL LEFT LIKE
    LIMIT LOAD LOCATION MAX MIN NOT NULL ON OR ORDER OVERWRITE PARTITION PLAN RESET SELECT SESSION
    SET SHOW SUM SYSTEM TABLE TABLES THEN TRANSFORM TRUE UNION USE USING WHEN WHERE WITH
"""
_WORD = re.compile(r"(?:[\w.$]|`[^`]*`)*(?:`[^`]*)?$")


def run_shell(terminal: Terminal, dialect: Dialect) -> None:
    keys, session = KeyBindings(), terminal.session

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        if not text.strip() or _COMMAND.fullmatch(text) or is_complete(text, dialect):
            event.current_buffer.validate_and_handle()
        else:
            event.current_buffer.newline(copy_margin=False)

    prompt = PromptSession[str](
        multiline=True,
        key_bindings=keys,
        history=_history(dialect.name.lower()),
        complete_while_typing=False,
        complete_in_thread=True,
        prompt_continuation=lambda width, *_: "...> ".rjust(width),
    )
    terminal.say(_HELP)
    while True:
        try:
            text = prompt.prompt(f"{session.prompt}> ", completer=_Names(session))
            match (found := _COMMAND.fullmatch(text)) and found[1].lower().lstrip("!").split():
                case None:
                    _run(terminal, text)
                case ["quit" | "exit" | "q"]:
                    return
                case ["format", name] if name in FORMATS:
                    terminal.format = name
                case _:
                    terminal.say(_HELP)
        except EOFError:
            return
        except KeyboardInterrupt:
            pass
        except (PystormError, OSError) as error:
            terminal.say(f"Error: {error}")


def _run(terminal: Terminal, text: str) -> None:
    for statement in terminal.session.statements(text):
        began = time.monotonic()
        rows = terminal.run(statement)
        count = "Done" if rows is None else f"{rows:,} row{'s' * (rows != 1)}"
        terminal.say(f"{count} ({time.monotonic() - began:.2f} s)")


def _history(name: str) -> History:
    """Only its owner can read it, as statements hold users' data."""
    try:
        make_folder(home())
        (path := home() / f"{name}-history").touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


class _Names(Completer):
    """For one prompt, as the next statement may change the names."""

    def __init__(self, session: Session) -> None:
        self._names = cache(lambda: sorted(set(_known(session))))

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        word = found[0] if (found := _WORD.search(document.current_line_before_cursor)) else ""
        keywords = _KEYWORDS.lower() if word.islower() else _KEYWORDS
        # What follows an alias's dot is a name too.
        for typed in dict.fromkeys([word, word.rpartition(".")[2]]):
            start = typed.replace("`", "").lower()
            names = [*self._names(), *(keywords.split() if typed == word else ())]
            if fits := [each for each in names if each.replace("`", "").lower().startswith(start)]:
                yield from (Completion(each, -len(typed)) for each in fits)
                return


def _known(session: Session) -> Iterable[str]:
    with suppress(PystormError, OSError):
        yield from session.names()
