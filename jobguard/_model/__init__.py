"""Plain values shared by every layer. Nothing here does I/O beyond reading the environment."""
