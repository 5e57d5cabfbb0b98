"""Steering from one instruction: make the model's states without it match its states with it."""
