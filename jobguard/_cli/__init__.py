"""The `jobguard` command."""
