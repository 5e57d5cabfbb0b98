"""One module per public analysis, each with its result type. A readout suggests; an intervention tests."""
