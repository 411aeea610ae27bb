"""Results that are kept from one run, to judge those of a later torch, driver or GPU."""
