"""What a job's process does for each command: build the parts, and hand the runner to the loop."""
