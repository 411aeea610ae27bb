"""Every private torch name that torchqual touches, by subsystem.

Imports are inside the functions, because importing dynamo takes seconds. Each name is listed in probe.py, under the
feature that needs it, and a feature's functions call `require` or `available` before they touch one.
"""
