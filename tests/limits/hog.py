"""A script that takes so many mebibytes, slowly enough to be seen on a busy machine.

Given the name of a file, it waits for that after its first 20 MiB, and keeps what it has at the end.
"""

import os
import sys
import time

mebibytes, *gate = sys.argv[1:]
kept = []
for taken in range(int(mebibytes)):
    # A guardian looks at all names again after 10 s, and the hog is to be named sooner than that.
    deadline = time.monotonic() + 5
    while gate and taken == 20 and not os.path.exists(*gate) and time.monotonic() < deadline:
        time.sleep(0.01)
    kept.append(b"x" * (1 << 20))
    time.sleep(0.002)
time.sleep(150 if gate else 0)
