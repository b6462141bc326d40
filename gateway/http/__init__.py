"""What all APIs share of HTTP: access, limits on bodies and connections, and streams."""
