"""Importing this sets the process's wall clock, as Python sees it, off by TEST_CLOCK_SKEW seconds."""

import os
import time

_true_time = time.time
time.time = lambda: _true_time() + float(os.environ["TEST_CLOCK_SKEW"])
