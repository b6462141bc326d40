"""How other programs are pointed at a server, for `hearthgate launch` and for the console."""
