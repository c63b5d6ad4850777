"""Reports as text, pages and exports. Nothing is computed here."""
