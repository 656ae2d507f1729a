"""`make smoke` starts four services from the built images, and checks their answers."""
