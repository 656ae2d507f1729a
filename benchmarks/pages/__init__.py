"""How fast pages become text: with drafts and without, and against other programs."""
