"""Running a stage in several processes, on one host or several."""
