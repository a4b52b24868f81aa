"""Documents to rows: pack and pad."""
