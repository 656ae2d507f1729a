"""How each family takes videos and sounds."""
