"""One file for each foreign checkpoint layout."""
