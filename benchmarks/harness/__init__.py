"""What every section shares: timing, checks, figures and their printing."""
