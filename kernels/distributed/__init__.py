"""Runs sharded lookups and merged exchanges. Only a model that is distributed imports this."""
