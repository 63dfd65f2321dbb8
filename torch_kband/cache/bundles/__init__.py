"""Search results as one file to ship: its container, its content, its signature, and where it is read from."""
