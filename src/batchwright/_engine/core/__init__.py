"""What every layer shares: the words and protocols of the engine, ragged arrays, hashes and errors."""
