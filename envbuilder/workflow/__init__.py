"""The whole flow, from a request to a checked folder."""
