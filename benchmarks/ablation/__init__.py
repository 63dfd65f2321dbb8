"""The bandit and its rivals, compared on tables of real GPU timings."""
