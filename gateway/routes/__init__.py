"""One thin module per API: wire type to internal request, events to wire type."""
