"""The job pages and `/metrics`, as a WSGI application. It needs the `web` extra."""

from jobguard._web.app import create_app

__all__ = ["create_app"]
