"""A conversation in the terminal. Replies go to standard output, the rest to standard error."""

import re
import sys
from contextlib import closing, suppress
from typing import Any, TextIO

from backends.errors import ConfigError
from backends.system.files import as_text
from gateway.cli.client import Client, RefusedError

_HELP = '''/clear  forget the conversation
/bye    end, as Ctrl-D does
"""     begin and end a message of several lines
Ctrl-C stops a reply.'''
_QUOTES = '"""'
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
# What a terminal would obey: controls other than tab and line feed, and what reverses text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """A carriage return is dropped, since it is nearly always half of a line's end."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) as data:
            return as_text(data).read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"standard input is not UTF-8 text (byte {error.start})") from error


class Chat:
    def __init__(self, client: Client, fields: dict[str, Any], system: str | None) -> None:
        self._client, self._fields = client, fields | {"stream": True}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def converse(self) -> None:
        with suppress(ImportError):
            # Importing it gives `input` editing keys and a history.
            import readline  # noqa: F401
        _note("Send a message, or /help.")
        while (text := _next_message()) is not None and text not in ("/bye", "/exit", "/quit"):
            if text == "/clear":
                self._turns.clear()
                _note("The conversation is forgotten.")
            elif re.fullmatch(r"/(\w+|\?)", text):
                _note(_HELP)
            elif text:
                self._take_turn(text)

    def ask(self, text: str) -> None:
        """What has been said of a reply that is cut off stays in the conversation."""
        question, reply = {"role": "user", "content": text}, _Reply()
        body = self._fields | {"messages": [*self._opening, *self._turns, question]}
        try:
            with closing(self._client.events("/v1/chat/completions", body)) as chunks:
                for choice in (choice for chunk in chunks for choice in chunk["choices"]):
                    reply.show(choice)
        finally:
            reply.end()
            if reply.text:
                self._turns += [question, {"role": "assistant", "content": reply.text}]

    def _take_turn(self, text: str) -> None:
        try:
            self.ask(text)
        except KeyboardInterrupt:
            pass
        except RefusedError as error:
            is_full = error.code == "context_length_exceeded"
            _note(f"error: {error}" + " /clear starts a new conversation." * is_full)
        print()


class _Reply:
    def __init__(self) -> None:
        self.text = ""
        self._is_thinking = self._is_cut = False

    def show(self, choice: dict[str, Any]) -> None:
        if thought := choice["delta"].get("reasoning_content"):
            heading, self._is_thinking = "" if self._is_thinking else "Thinking...\n", True
            _write(sys.stderr, heading + thought, is_dim=True)
        if text := choice["delta"].get("content"):
            self._end_thought()
            self.text += text
            _write(sys.stdout, text)
        self._is_cut = choice.get("finish_reason") == "length"

    def end(self) -> None:
        self._end_thought()
        if self.text and not self.text.endswith("\n"):
            _write(sys.stdout, "\n")
        if self._is_cut:
            _note("The reply was cut off by --max-tokens or by the model's context.")

    def _end_thought(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            _note("\n...done thinking.\n")


def _next_message() -> str | None:
    """None at the end of the input. Ctrl-C drops what has been typed."""
    try:
        text = input(">>> ").strip()
        if text.startswith(_QUOTES):
            text = text.removeprefix(_QUOTES)
            while not text.rstrip().endswith(_QUOTES):
                text += "\n" + input("... ")
            text = text.rstrip().removesuffix(_QUOTES).strip("\n")
    except EOFError:
        print()
        return None
    except KeyboardInterrupt:
        _note("\nCtrl-D or /bye ends the chat.")
        return ""
    return text


def _note(text: str) -> None:
    _write(sys.stderr, text + "\n", is_dim=True)


def _write(stream: TextIO, text: str, *, is_dim: bool = False) -> None:
    """Even in a pipe, since a terminal is often at its far end."""
    text = harmless(text).encode(stream.encoding, "replace").decode(stream.encoding)
    print(f"{_DIM}{text}{_PLAIN}" if is_dim and stream.isatty() else text, end="", file=stream)
    stream.flush()
