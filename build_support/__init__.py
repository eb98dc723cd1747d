"""The build of the compiled module. Used by setup.py, and not installed."""
