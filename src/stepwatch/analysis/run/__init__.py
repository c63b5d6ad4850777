"""Measures one rank's training loop: its steps, phases, samples and device."""
