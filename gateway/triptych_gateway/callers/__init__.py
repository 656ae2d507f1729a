"""Who is calling, and how much each may ask."""
