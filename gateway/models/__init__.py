"""The models being served: their names, their adapters, and when they are in memory."""
