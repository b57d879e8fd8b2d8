"""Other projects' function names and arguments, on epifuse's kernels: `diffsinger`, `k2` and `sglang`."""
