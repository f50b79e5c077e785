"""The sides of the benchmark's cases. Each runs in a process of its own."""
