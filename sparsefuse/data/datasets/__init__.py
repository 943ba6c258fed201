"""One module for each data set, and what they share."""
