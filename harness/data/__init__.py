"""Data: the order of the samples, and turning them into batches on the device."""
