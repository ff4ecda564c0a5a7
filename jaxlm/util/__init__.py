"""Files, the cache, the console, options and the process. Nothing here knows of models or data."""
