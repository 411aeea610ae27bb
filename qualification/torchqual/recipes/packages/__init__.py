"""AOTInductor packages: building, checking and calling them."""
