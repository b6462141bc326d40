"""Batches: a file's lines become rows, each row runs as a request, and the results become files.

Every step can be repeated, so a batch goes on from wherever its last runner died.
"""
