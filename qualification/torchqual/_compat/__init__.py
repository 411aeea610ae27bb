"""Every private torch name that torchqual touches, by subsystem.

Imports are inside the functions, because importing dynamo takes seconds.
"""
