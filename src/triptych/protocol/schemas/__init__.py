"""Makes an answer valid under a JSON schema.

`reading` brings a schema into one plain form. From that, `sampling_schema` writes what llguidance
enforces token by token, and `validation` checks a whole answer against all of it.
"""
