"""Devices: finding one, asking what it can do, and telling its faults apart."""
