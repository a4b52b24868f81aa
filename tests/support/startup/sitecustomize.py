"""Each process that the tests start runs this. Rarer collections save a third of the time to import torch."""

import gc

gc.set_threshold(50_000, 20, 100)
