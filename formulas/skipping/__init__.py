"""What lets a back end skip pairs: the coordinates that order the points, and bounds over boxes of columns."""
