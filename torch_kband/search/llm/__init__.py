"""Talking to a language model: the endpoint, budgets, and exchanges as files."""
