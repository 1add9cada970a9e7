"""Messages that are typed on a terminal."""

import os
import sys
from typing import Any

from anybit.system.files import standard_input
from anybit.system.terminal import tell


class LineEditor:
    """A pasted text stays one message. Alt-Enter begins a new line, and Up brings one back."""

    def __init__(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: Any = None
        # It needs a terminal to draw on. Standard output may be meant for a file.
        if screen := next((s for s in (sys.stderr, sys.stdout) if s and s.isatty()), None):
            os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")  # Not all terminals answer that.
            self._session = PromptSession(key_bindings=keys, output=create_output(screen))

    def read(self, prompt: str = "> ") -> str | None:
        """None at Ctrl-D. At Ctrl-C, what was typed goes into the history, and this is empty."""
        try:
            if self._session:
                return str(self._session.prompt(prompt))
            tell(prompt, end="")
            return standard_input().readline() or None
        except EOFError:
            return None
        except KeyboardInterrupt:
            if self._session:
                self._session.default_buffer.append_to_history()
            tell("(Up brings back what you typed; Ctrl-D leaves)")
            return ""

    def agrees(self, question: str) -> bool:
        return (self.read(f"{question} [y/N] ") or "").strip().lower() in ("y", "yes")
