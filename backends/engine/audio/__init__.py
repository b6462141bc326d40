"""Reading and writing sound files, for any backend that hears or speaks. It needs PyAV."""
