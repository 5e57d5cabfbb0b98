"""The commands, grouped by topic. Each module lists its own in `COMMANDS`."""
