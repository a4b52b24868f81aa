"""Documents to rows: pack, pad and mix."""
