"""The pieces from which reply formats are declared, and how they become a grammar and a parser."""
