"""Where models run: the device, micro-batches, and several processes on one host or on many."""
