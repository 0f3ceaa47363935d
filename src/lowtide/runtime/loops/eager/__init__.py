"""Loops on a framework whose operations run as they are called.

A backend records one step with its gradient, which `body` cuts into parts. `passes` runs those by a
plan, on `arrays`. `scans` is the protocol for loops, less what only the framework can do.
"""
