"""Which row comes when: shuffles and mixture schedules."""
