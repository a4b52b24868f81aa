"""Tokenizers: text to ids."""
