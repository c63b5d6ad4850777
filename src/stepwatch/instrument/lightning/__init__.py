"""The hooks for Lightning: `trainer.py` patches the Trainer, and `actions.py` reads its names."""
