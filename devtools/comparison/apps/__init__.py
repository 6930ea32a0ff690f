"""What the workers import: the jobs, and the few lines that put them on each queue."""
