"""Sends Upslope's messages to the console and to a run's train.log."""

import logging
import sys
from pathlib import Path


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno == logging.WARNING else "") + super().format(record)


def log_to(output_dir: Path) -> logging.Logger:
    console = logging.StreamHandler(sys.stdout)
    console.addFilter(lambda record: not getattr(record, "file_only", False))
    log = logging.getLogger("upslope")
    for old in log.handlers:
        old.close()
    log.handlers = [console, logging.FileHandler(output_dir / "train.log", encoding="utf-8", delay=True)]
    for handler in log.handlers:
        handler.setFormatter(_Formatter())
    log.setLevel(logging.INFO)
    log.propagate = False
    return log
