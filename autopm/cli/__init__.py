"""The `autopm` command."""
