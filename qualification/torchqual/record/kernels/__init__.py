"""The reference for one kernel: its piece of the graph, run as written, at a higher precision, and shaken."""
