"""What lpcoll logs, in a rank's process."""

import logging


def collect_logs(level=logging.WARNING):
    """Return a list to which each later message of at least `level` is added."""
    messages = []
    handler = logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("lpcoll")
    logger.addHandler(handler)
    logger.setLevel(min(level, logger.getEffectiveLevel()))
    return messages
