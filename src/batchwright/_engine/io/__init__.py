"""Local files, locks and URLs."""
