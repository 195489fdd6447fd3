"""Forwards the package's log records to the log of the current mmengine Runner."""

import logging

from mmengine.logging import MMLogger


class _RunnerLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if MMLogger._instance_dict:  # `get_current_instance` would otherwise create a logger
            MMLogger.get_current_instance().log(record.levelno, record.getMessage())


_LOGGER = logging.getLogger('mmloss_ext')
_LOGGER.setLevel(logging.INFO)
_LOGGER.addHandler(_RunnerLogHandler())
