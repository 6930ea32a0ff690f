"""Supervising one process tree. Nothing here knows Redis or a queue."""
