"""Sends Upslope's messages to the console and to a run's train.log."""

import logging
from pathlib import Path


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno == logging.WARNING else "") + super().format(record)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # By the stream of the moment, through which a live progress bar keeps lines above itself.
        print(self.format(record), flush=True)


def log_to(output_dir: Path | None) -> logging.Logger:
    console = _Console()
    console.addFilter(lambda record: not getattr(record, "file_only", False))
    log = logging.getLogger("upslope")
    for old in log.handlers:
        old.close()
    log.handlers = [console]
    if output_dir:
        log.handlers.append(logging.FileHandler(output_dir / "train.log", encoding="utf-8", delay=True))
    for handler in log.handlers:
        handler.setFormatter(_Formatter())
    log.setLevel(logging.INFO)
    log.propagate = False
    return log
