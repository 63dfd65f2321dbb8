"""The GPU fingerprint and the store of search results."""
