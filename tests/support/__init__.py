"""Real workers, and the means to drive them."""
