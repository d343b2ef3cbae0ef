"""This package has what every other layer builds on: devices, ranks, seeding, signals, files and the console."""
