"""`make bench-gpu`: how close a stack comes to what its GPU could do."""
