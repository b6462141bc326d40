"""BERT-like encoders, run from end to end by our own kernels."""
