"""Fits a model to a machine before it is loaded: its context, its cache, and what goes where."""
