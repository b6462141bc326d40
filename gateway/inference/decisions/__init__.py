"""Closed questions about one text, answered by scoring every allowed answer."""
