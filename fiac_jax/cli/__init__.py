"""The `fiac` command."""
