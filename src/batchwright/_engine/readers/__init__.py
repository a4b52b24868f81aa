"""Files and iterables to records."""
