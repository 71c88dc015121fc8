"""The ways to start a server, and the life of the API process."""
