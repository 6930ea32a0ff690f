"""What the Django tests do with the database, in the worker and in the job."""

import contextlib
import gc

from django.db import connection, transaction

from tests.apps import jobs


def backend_pid():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


def note_backend(name):
    jobs.note(name, backend_pid())


def query(then):
    gc.collect()  # a forgotten connection would be closed here
    note_backend("job")
    if then == "close":
        connection.close()
    elif then == "lose":
        connection.connection.close()
        backend_pid()
    elif then == "crash":
        with transaction.atomic():
            backend_pid()
            jobs.segfault()


def send_in_transactions(send, count_waiting):
    """`send` is called in a transaction that is rolled back, and then in one that is committed."""
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        send("rolled back")
        raise ZeroDivisionError
    with transaction.atomic():
        returned = send("committed")
        waiting = count_waiting()
    jobs.note("sent", {"returned": returned, "before": waiting, "after": count_waiting()})
