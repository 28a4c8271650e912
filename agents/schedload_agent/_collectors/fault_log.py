"""Logging a fault once, although the collector that has it runs again and again."""

from __future__ import annotations

import logging

log = logging.getLogger(__name__)


class FaultLog:
    """Logs a recurring collector's fault when it begins, changes and ends."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._fault = ""

    def note(self, fault: str) -> None:
        """An empty `fault` means that all is well."""
        if fault and fault != self._fault:
            log.warning("%s: %s", self._subject, fault)
        elif self._fault and not fault:
            log.info("%s works again", self._subject)
        self._fault = fault
