"""The work of each command, as a function of its options."""
