"""Runs the same faults on stock Celery, well-configured Celery, stock RQ and jobguard, and prints what each did."""
