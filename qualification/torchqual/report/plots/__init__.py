"""Pictures, as data URIs. Series differ by line style or label as well as by colour."""
