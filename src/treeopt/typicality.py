"""How typical of some data an input is: an isolation forest, built as one more ensemble."""
