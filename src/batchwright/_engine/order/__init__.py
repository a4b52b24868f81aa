"""Which row comes when: shuffles and mixtures."""
