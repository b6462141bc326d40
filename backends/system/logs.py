"""One log format for the gateway and its workers.

A record may carry `extra={"fields": {...}}`, which follow its message as name=value or as JSON.
"""

import json
import logging
import re
from datetime import UTC, datetime

from backends.errors import BackendError

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f" {name}={_word(value)}" for name, value in _fields(record).items())
        return super().formatMessage(record) + "".join(fields)


class _JSON(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return getattr(record, "fields", {})


def _word(value: object) -> object:
    """Quoted where it could pass for another field or another line."""
    return json.dumps(value) if isinstance(value, str) and not _PLAIN.fullmatch(value) else value


def configure_logging(level: str, form: str = "text") -> None:
    """Libraries stay at warnings: they log every download and every tensor."""
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JSON() if form == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    # Neither format shows where a record was made, which is slow to find.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.captureWarnings(True)
    for package in ("backends", "gateway"):
        logging.getLogger(package).setLevel(level.upper())


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def explain(error: BaseException) -> str:
    text = one_line(error) if isinstance(error, BackendError) else one_line(repr(error))
    # A file's name may not be valid Unicode.
    return text.encode(errors="replace").decode()
