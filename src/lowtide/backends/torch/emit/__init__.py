"""Follows a schedule, one operator at a time."""
