"""Speed benchmarks. `python -m benchmarks` runs them and writes docs/speed.md."""
