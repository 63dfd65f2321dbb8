"""The `kband` command."""
