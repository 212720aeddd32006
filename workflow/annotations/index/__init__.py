"""Find a job's files, share them out, and index them on workers."""
