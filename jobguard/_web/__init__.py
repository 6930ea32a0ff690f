"""The job pages and `/metrics`."""

from importlib.util import find_spec

if not (find_spec("flask") and find_spec("prometheus_client")):
    raise ImportError("The web page needs Flask and prometheus-client. Install jobguard's `web` extra.")
