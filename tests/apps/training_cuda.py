"""Importing this loads the CUDA driver, and initialises it when `TEST_CUDA_INIT` says."""

import ctypes
import os

from celery import signals

WHEN = os.environ["TEST_CUDA_INIT"]


def load(**_):
    driver = ctypes.CDLL("libcuda.so.1")
    if WHEN != "never":
        assert driver.cuInit(0) == 0


if WHEN == "in-pool-process":
    signals.worker_process_init.connect(load)
else:
    load()
