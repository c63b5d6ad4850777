"""Measures one trace: its steps, operators, modules, kernels and idle time."""
