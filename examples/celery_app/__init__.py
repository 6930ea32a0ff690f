"""A small Celery application that trains models under jobguard, and keeps a job table of its own."""
