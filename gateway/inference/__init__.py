"""The service that every API and every batch calls. It knows nothing of HTTP."""
