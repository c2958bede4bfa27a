"""Training, evaluation, diagnostics and adaptation: the code that connects models to environments and datasets."""
