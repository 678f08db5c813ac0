"""What the SQLAlchemy and Django integrations share."""
