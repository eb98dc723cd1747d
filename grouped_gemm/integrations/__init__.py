"""Other packages' interfaces. Each module imports its package, so none is imported unasked."""
