"""The command line: parse, call the public API, print. Nothing heavy is imported until a command runs."""

lazy from steer.cli.app import command, main

__all__ = ["command", "main"]
