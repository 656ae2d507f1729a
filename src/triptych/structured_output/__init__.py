"""Holds an answer to a JSON schema, a regex or a list of choices.

`schema` brings a JSON schema into one plain form. From that, `sampling_schema` writes what
llguidance enforces token by token, and `validation` checks a whole answer against all of it.
"""
