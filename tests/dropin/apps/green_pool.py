from celery.concurrency import solo


class TaskPool(solo.TaskPool):
    is_green = True
