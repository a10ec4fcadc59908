"""Other suites of JAX environments. Each module imports its suite, which is an extra."""
