"""A loaded model at work: the engine that advances every request, and its parts."""
