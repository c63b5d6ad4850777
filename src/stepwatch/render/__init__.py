"""Reports as text. Nothing is computed here."""
