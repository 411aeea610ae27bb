"""Production code: a service imports the same recipe that the suite qualified. No pytest here."""
