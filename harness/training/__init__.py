"""The built-in trainer: from a config to objects, and the step that trains them."""
