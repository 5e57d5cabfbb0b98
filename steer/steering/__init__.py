"""What can be applied to a run: control vectors, interventions, CFG, biases and bans."""
