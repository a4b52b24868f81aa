"""From the ways in which files spell messages and tools to the one that chat templates read."""
