"""Videos and sounds, as a model takes them. `readers` opens their files."""
