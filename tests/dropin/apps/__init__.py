"""Applications that are the same with and without jobguard, but for the line that switches it on."""
