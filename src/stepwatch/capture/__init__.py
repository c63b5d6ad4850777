"""Opens and closes operator windows, which are stretches of steps traced by torch.profiler."""
