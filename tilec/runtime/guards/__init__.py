"""Notices when a Python value that a traced program may depend on has changed."""
