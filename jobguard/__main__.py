"""`python -m jobguard`, for where the environment's scripts are not on the PATH."""

from jobguard._cli import main

if __name__ == "__main__":
    main(prog_name="jobguard")
