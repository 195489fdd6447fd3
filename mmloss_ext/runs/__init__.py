"""Config loading, launching, work directories and resuming, for both tasks."""
