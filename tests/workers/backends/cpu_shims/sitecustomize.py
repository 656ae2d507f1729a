"""Collects garbage less often, since SGLang's processes spend most of a test on imports."""

import gc

gc.set_threshold(100_000)
