"""The public objects: `Profiler`, `Run`, `Trace`, their reports, and saved windows."""
