"""A script that takes so many mebibytes, for a shell to run."""

import sys

kept = [b"x" * (1 << 20) for _ in range(int(sys.argv[1]))]
