"""The ground that every layer stands on: devices, ranks, seeding, signals, files and the console."""
