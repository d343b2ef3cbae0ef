"""This package defines the settings, composes and checks them, and says which may change on a resume."""
