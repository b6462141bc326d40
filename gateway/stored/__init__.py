"""What the store keeps for callers: responses and files, each seen only by its own key."""
