"""The parts of `triptych batch`. Start with job.py, which shows a whole run."""
