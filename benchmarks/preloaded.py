"""An RQ settings module (`rq worker -c`) that loads torch into the worker."""

import torch  # noqa: F401
