"""This package finds a device, asks what it can do, and tells its faults apart."""
