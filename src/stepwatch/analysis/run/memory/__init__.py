"""What the records of memory say: whether it grows, what holds it, and where it goes."""
