"""The generation and embedding loops that every runtime shares."""
