"""Child processes: the scheduler, the executors, and one function for each phase."""
