"""Reading a store at a URL in ranges: many at once, verified, and through a bounded cache."""
