"""The buckets of every histogram of seconds."""

# From half a millisecond, for a transfer on a GPU, to minutes, for a large image on a CPU.
SECONDS_BUCKETS = [round(0.0005 * 1.5**step, 5) for step in range(32)]
