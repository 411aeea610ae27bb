"""What loops over recording and judging: further noise samples, sweeps, restarts and timing."""
