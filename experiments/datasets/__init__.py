"""Examples and labels, from the files and names that users give."""
