"""Faster ways to the ids of `tokenizers`. Each takes only the pipelines for which it is known to be exact."""
