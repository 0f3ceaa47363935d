"""The public transforms, written once on the backend protocol."""
