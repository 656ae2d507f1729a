"""Video files, as a player shows them. Only reader processes import these modules."""
