"""Load tests, and the benchmark beside peers. For a checkout: the distribution leaves it out."""
