"""Swap files, which hold bytes and know no framework."""
