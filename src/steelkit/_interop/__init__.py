"""Taking part in what a framework does to calls. Each is loaded once its arrays have been seen."""
