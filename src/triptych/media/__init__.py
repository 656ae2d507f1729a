"""From bytes to pixels or samples, knowing no model."""
