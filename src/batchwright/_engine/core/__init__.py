"""What every layer shares: ragged arrays, the dataset protocol, hashes, atomic files and errors."""
