"""The worker process: verify, time, profile."""
