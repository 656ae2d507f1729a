"""All that computes on a device: the forward step, attention, sampling and the vision tower."""
