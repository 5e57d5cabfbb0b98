"""Which sub-layer, head or neuron writes a contrast.

Each component's write is differenced between the prompts and projected on a direction. That finds large
contributors, not causes: patching tests those.
"""
