"""Speed and memory beside peers. `python -m tests.benchmarks [SECTION ...]` runs them."""
