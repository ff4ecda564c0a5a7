"""Files, the cache, the console, options and the process. It imports only `errors`."""
