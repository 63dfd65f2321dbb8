"""A report as one web page that needs no network and no scripts."""
