"""Each module runs one simulator on a trial, as its own documentation would have it."""
