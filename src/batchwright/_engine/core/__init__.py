"""What every layer shares: the types and interfaces of the engine, ragged arrays, hashes, counters and errors."""
