"""False alarms and detection of the gate, beside three usual checks: `python -m benchmarks.gate`."""
