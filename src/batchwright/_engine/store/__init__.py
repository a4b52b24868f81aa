"""Documents on disk and in memory."""
