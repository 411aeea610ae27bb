"""What a verdict costs beyond the compile. Each declaration here is also the bare script that it is compared with."""
