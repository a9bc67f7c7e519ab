"""Token counts, scorers, the in-order kernel, eviction and deltas. No I/O."""
