"""`make demo`: train the examples under real workers of both queues, and show each way that a job can end."""
