"""What keeps loads few: flights, leases and the origin limits."""
