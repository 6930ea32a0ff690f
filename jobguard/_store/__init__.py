"""Every key in Redis and every atomic transition. Nothing here knows a process tree, or imports a queue."""
