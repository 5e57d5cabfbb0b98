"""Corrections: stored facts, which steer a prompt that asks for one of them."""
