"""Run a part of an unedited forward pass, which both cutting and running do."""
