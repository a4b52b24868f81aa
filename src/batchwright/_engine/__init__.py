"""The private engine. Nothing in here is covered by the compatibility promise."""
