"""`make bench`: Tailrace beside its peers, in one run. docs/benchmarks.md has the method."""
