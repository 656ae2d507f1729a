"""Runners that are faster than the stock one, and the check that each passes before it is used."""
