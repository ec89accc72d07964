"""From the command line, job files and config folders to checked configs."""
