"""The phases that no hook can see, from what each statement does in the loop."""
