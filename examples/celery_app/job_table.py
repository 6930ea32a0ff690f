"""The application's own table of jobs, such as a website would show. No row stays "processing" for ever."""

import sqlite3
from contextlib import closing

from jobguard import JobRecord

from . import settings

_SCHEMA = "CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, status TEXT NOT NULL, detail TEXT NOT NULL)"


def add(job_id: str) -> None:
    _execute("INSERT INTO jobs VALUES (?, 'processing', '')", job_id)


def remove(job_id: str) -> None:
    _execute("DELETE FROM jobs WHERE id = ?", job_id)


def record_ending(record: JobRecord) -> None:
    """The task's `on_end` hook, which runs outside the job, and on another worker if the job's own is gone.

    It may be called twice for one ending, so it does nothing that can't be repeated.
    """
    _execute("UPDATE jobs SET status = ?, detail = ? WHERE id = ?", record.state.value, record.message, record.id)


def rows() -> list[tuple[str, ...]]:
    """Each job's id, status and detail, oldest first."""
    return _execute("SELECT id, status, detail FROM jobs ORDER BY rowid")


def _execute(statement: str, *values: str) -> list[tuple[str, ...]]:
    settings.DATA_DIR.mkdir(parents=True, exist_ok=True)
    # A connection for each statement, because SQLite's must not cross a fork.
    with closing(sqlite3.connect(settings.DATA_DIR / "jobs.sqlite3", timeout=30)) as database, database:
        database.execute(_SCHEMA)
        return database.execute(statement, values).fetchall()
