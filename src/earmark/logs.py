"""Logs. A message is fixed words followed by `name=%s` fields, so it can be written as text or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]

_FIELD = re.compile(r" (\w+)=%[sd]")


class _JsonFormatter(logging.Formatter):
    """Writes a record as one JSON object, with a key for each `name=%s` field of its message."""

    def format(self, record: logging.LogRecord) -> str:
        names = _FIELD.findall(str(record.msg))
        values = record.args if isinstance(record.args, tuple) else ()
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
        }
        if len(names) == len(values):
            entry |= {"message": _FIELD.sub("", str(record.msg))} | dict(zip(names, values, strict=True))
        else:
            entry["message"] = record.getMessage()
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def log_to_stderr(form: LogFormat = "text") -> None:
    """Send the process's logs, from level INFO up, to standard error."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s")
    handler.setFormatter(_JsonFormatter() if form == "json" else text)
    # uvloop says this, with a traceback, of a handshake that was given up. Whoever gave it up says why.
    handler.addFilter(lambda record: not str(record.msg).startswith("Fatal error on SSL protocol"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
