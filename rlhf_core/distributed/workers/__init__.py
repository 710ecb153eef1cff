"""Running a stage's work in other processes, on this machine or on a cluster."""
