"""`python -m benchmarks`: speed, error and memory beside whichever peers are installed."""
