"""The JSON of TF Serving's REST API, as both the client and the embedded server need it."""
