"""The exceptions. Each names `jobguard` as its module, because Celery's JSON results store that name."""


class JobguardError(Exception):
    """The root of jobguard's errors."""

    __module__ = "jobguard"


class ConfigError(JobguardError, ValueError):
    """An option, a setting or an argument has a value that can't be used."""

    __module__ = "jobguard"


class JobNotFound(JobguardError, LookupError):
    """No job with this id is known."""

    __module__ = "jobguard"


class StoreUnavailable(JobguardError):
    """Redis can't be reached, or refuses the request."""

    __module__ = "jobguard"


class JobTerminated(JobguardError):
    """The job ended with no result and no exception of its own. The text starts with its state."""

    __module__ = "jobguard"


class JobCrashed(JobTerminated):
    """The job's process died of a native fault, or exited with no result."""

    __module__ = "jobguard"


class JobOutOfMemory(JobTerminated):
    """The job ran out of memory. Not a `MemoryError`, which would take a Celery worker down."""

    __module__ = "jobguard"


class JobTimedOut(JobTerminated):
    """The job ran past its time limit, or stalled."""

    __module__ = "jobguard"


class JobAborted(JobTerminated):
    """The job's worker was shut down or lost, or a signal from outside ended the job."""

    __module__ = "jobguard"


class StopRequested(BaseException):
    """Raised inside a job that has been told to stop. It never leaves the job's process."""

    __module__ = "jobguard"
