"""Demo and benchmarks, as functions that return data."""
