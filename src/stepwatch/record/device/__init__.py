"""Times phases on the GPU's stream, and reads the driver's figures."""
