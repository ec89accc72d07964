"""GPipe: cut an unedited model into stages and run them as processes."""
