"""The requests and replies of OpenAI's API."""
