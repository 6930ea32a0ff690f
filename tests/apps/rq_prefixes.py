"""Classes that keep RQ's keys under prefixes of their own."""

import rq


class Job(rq.job.Job):
    redis_job_namespace_prefix = "app:job:"


class Queue(rq.Queue):
    redis_queue_namespace_prefix = "app:queue:"
