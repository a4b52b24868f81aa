"""Schemas: what the columns of a record mean, and how they become a document."""
