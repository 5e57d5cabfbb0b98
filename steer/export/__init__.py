"""Steering as weights, in the files that other programs load."""
