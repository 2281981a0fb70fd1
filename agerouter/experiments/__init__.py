"""The papers' studies, checks and benchmarks. Only the command line imports them."""
