"""The sites of a forward pass, and one module for each family whose checkpoints can be converted."""
