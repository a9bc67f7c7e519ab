"""All access to Redis: the connection, a model's keys, the changelog and backups."""
