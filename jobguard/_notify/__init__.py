"""Telling people how jobs ended, by mail, chat or webhook."""

from jobguard._notify.notifier import Notifier

__all__ = ["Notifier"]
