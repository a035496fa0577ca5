"""The file formats under the reader. A source scans a file and reads a box of an array."""
