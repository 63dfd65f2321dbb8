"""The bandit that improves a kernel."""
