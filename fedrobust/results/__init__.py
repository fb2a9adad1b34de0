"""What a run leaves behind: statistics, the run folder, the table and the histogram."""
