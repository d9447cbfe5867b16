"""Speed benchmarks. `python -m benchmarks` runs them and writes README.md."""
