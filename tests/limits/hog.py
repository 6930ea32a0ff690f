"""A script that takes so many mebibytes, slowly enough to be seen on a busy machine."""

import sys
import time

kept = []
for _ in range(int(sys.argv[1])):
    kept.append(b"x" * (1 << 20))
    time.sleep(0.002)
